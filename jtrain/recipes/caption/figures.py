"""Spectrograms with their captions and attention, for the report and the preview."""

import os
from collections.abc import Mapping, Sequence

import matplotlib
import numpy as np
from jaxtyping import Float
from PIL import Image, ImageDraw

from jtrain.data.source import Example
from jtrain.data.vocabulary import Vocabulary
from jtrain.recipes.caption.data import ClipSource
from jtrain.recipes.caption.frontend import Frames
from jtrain.recipes.caption.metrics import Cider
from jtrain.recipes.caption.prediction import read_words
from jtrain.recipes.caption.words import join_words
from jtrain.runs.pictures import PADDING_COLOUR, Gallery, Picture, caption_font, sample_and_worst

_CLIPS_IN_A_GALLERY = 6
_MOST_REFERENCES = 5
_WIDTH, _HEIGHT, _MARGIN, _ROW = 480, 96, 96, 14


def draw_results(
    source: ClipSource, outputs: Mapping[int, Example], vocabulary: Vocabulary, language: str, stride: int
) -> list[Gallery]:
    cider = Cider([source.clips[index].captions for index in outputs])
    words = {index: read_words(output, vocabulary) for index, output in outputs.items()}
    scores = {index: cider.score(words[index], source.clips[index].captions) for index in outputs}
    front_end = source.features.front_end

    def draw(index: int) -> Picture:
        clip, output, frames = source.clips[index], outputs[index], source.features.read(source.sounds[index])
        image = _spectrogram(frames, _WIDTH)
        if "attention" in output:
            # The font has no Chinese, so those words are numbered, here and in the caption.
            labels = [str(n) if language == "zh" else word for n, word in enumerate(words[index], 1)]
            image = _add_attention(image, output["attention"][:, : max(len(frames) // stride, 1)], labels)
        numbered = [f"{word}({n})" for n, word in enumerate(words[index], 1)]
        caption = join_words(numbered if language == "zh" and "attention" in output else words[index], language)
        texts = {"Caption": caption + " [truncated]" * bool(output["truncated"])}
        texts |= {
            f"Label {n}": join_words(text, language) for n, text in enumerate(clip.captions[:_MOST_REFERENCES], 1)
        }
        seconds = len(frames) * front_end.hop / front_end.rate
        facts = {"CIDEr": f"{scores[index]:.2f}", "Seconds": f"{seconds:.1f}", "Clip": os.path.basename(clip.name)}
        return Picture(image, facts, texts)

    return sample_and_worst("clips", list(outputs), scores.__getitem__, draw, _CLIPS_IN_A_GALLERY)


def draw_example(example: Example, caption: str) -> Picture:
    """Show the padding in a colour of its own, since the model sees none of it."""
    frames, length = example["frames"], int(example["length"])
    image = Image.new("RGB", (_WIDTH, _HEIGHT), PADDING_COLOUR)
    image.paste(_spectrogram(frames[:length], max(_WIDTH * length // len(frames), 1)))
    return Picture(image, {"Caption": caption})


def _spectrogram(frames: Frames, width: int) -> Image.Image:
    # Digital silence lies far below all else, and would use up the colours.
    levels = (frames - frames.max()) / np.clip(np.ptp(frames), 1e-6, 18) + 1
    return _paint(levels.T[::-1], "magma", (width, _HEIGHT))


def _add_attention(spectrogram: Image.Image, attention: Float[np.ndarray, "t s"], labels: Sequence[str]) -> Image.Image:
    """Put a row under the spectrogram for each word, darkest where the decoder listened most."""
    image = Image.new("RGB", (_MARGIN + _WIDTH, _HEIGHT + _ROW * len(labels)), "white")
    image.paste(spectrogram, (_MARGIN, 0))
    font = caption_font(12)
    for row, (label, weights) in enumerate(zip(labels, attention, strict=False)):
        top = _HEIGHT + _ROW * row
        image.paste(_paint(weights[None] / max(weights.max(), 1e-6), "Blues", (_WIDTH, _ROW - 1)), (_MARGIN, top + 1))
        ImageDraw.Draw(image).text((_MARGIN - 5, top), label[:13], "black", font, anchor="ra")
    return image


def _paint(levels: Float[np.ndarray, "h w"], colours: str, size: tuple[int, int]) -> Image.Image:
    pixels = matplotlib.colormaps[colours](np.clip(levels, 0, 1), bytes=True)[..., :3]
    return Image.fromarray(pixels).resize(size, Image.Resampling.BOX)
