"""Spectrograms with their captions and attention, for the report and the preview."""

import os

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageDraw

from jtrain.contract.recipe import Outputs
from jtrain.data.source import Example
from jtrain.data.vocabulary import END, Vocabulary
from jtrain.recipes.caption.data.captions import RESERVED_WORDS, detokenize
from jtrain.recipes.caption.data.frontend import Frames
from jtrain.recipes.caption.data.source import ClipSource
from jtrain.recipes.caption.evaluate import results
from jtrain.recipes.caption.predict import output_words
from jtrain.reporting.pictures import PADDING_COLOUR, Gallery, Picture, caption_font, legible, sample_and_worst

_CLIPS_IN_A_GALLERY = 6
_MAX_REFERENCES = 5
_WIDTH, _HEIGHT, _MARGIN, _ROW = 480, 96, 96, 14


def draw_results(source: ClipSource, outputs: Outputs) -> list[Gallery]:
    """Draw a sample of the clips and the worst ones: spectrogram, attention, generated caption and references."""
    settings, language = source.settings, source.settings.data.language
    rows = dict(zip(outputs, results(source, outputs), strict=True))

    def draw(index: int) -> Picture:
        row, output, frames = rows[index], outputs[index], source.dataset.frames(source.rows[index])
        image, caption = _spectrogram(frames, _WIDTH), row["caption"]
        if "attention" in output:
            labels = output_words(output, source.vocabulary)
            if language == "zh":
                # The font has no Chinese, so the words are numbered, in the picture and in the caption.
                caption = "".join(f"{word}({n})" for n, word in enumerate(labels, 1))
                labels = [str(n + 1) for n in range(len(labels))]
            steps = max(len(frames) // source.preprocess.stride, 1)
            image = _add_attention(image, output["attention"][:, :steps], labels)
        texts = {"Caption": f"{caption} [truncated]" if row["truncated"] else caption}
        texts |= {f"Label {n}": label for n, label in enumerate(row["labels"][:_MAX_REFERENCES], 1)}
        seconds, name = len(frames) * settings.audio.hop / settings.audio.rate, os.path.basename(row["input"])
        return Picture(image, {"CIDEr": f"{row['cider'] or 0:.2f}", "Seconds": f"{seconds:.1f}", "Clip": name}, texts)

    return sample_and_worst("clips", list(rows), lambda index: rows[index]["cider"] or 0, draw, _CLIPS_IN_A_GALLERY)


def draw_example(example: Example, vocabulary: Vocabulary, language: str) -> Picture:
    """Draw a training example with its caption. The padding has a colour of its own, since the model ignores it."""
    ids = example["targets"].tolist()
    caption = detokenize(vocabulary.to_tokens(ids[: ids.index(END)], RESERVED_WORDS), language)
    frames, length = example["frames"], int(example["length"])
    image = Image.new("RGB", (_WIDTH, _HEIGHT), PADDING_COLOUR)
    image.paste(_spectrogram(frames[:length], max(_WIDTH * length // len(frames), 1)))
    return Picture(image, {"Caption": caption})


def _spectrogram(frames: Frames, width: int) -> Image.Image:
    # The range is capped, since digital silence is so low that it would take up most of the colour scale.
    levels = (frames - frames.max()) / np.clip(np.ptp(frames), 1e-6, 18) + 1
    return _heatmap(levels.T[::-1], "magma", (width, _HEIGHT))


def _add_attention(spectrogram: Image.Image, attention: Float[np.ndarray, "t s"], labels: list[str]) -> Image.Image:
    """Put a row under the spectrogram for each word, darkest where its attention is highest."""
    image = Image.new("RGB", (_MARGIN + _WIDTH, _HEIGHT + _ROW * len(labels)), "white")
    image.paste(spectrogram, (_MARGIN, 0))
    for row, (label, weights) in enumerate(zip(labels, attention, strict=False)):
        top = _HEIGHT + _ROW * row
        image.paste(_heatmap(weights[None] / max(weights.max(), 1e-6), "Blues", (_WIDTH, _ROW - 1)), (_MARGIN, top + 1))
        shown = legible(label[:13], f"word {row + 1}")
        ImageDraw.Draw(image).text((_MARGIN - 5, top), shown, "black", caption_font(12), anchor="ra")
    return image


def _heatmap(levels: Float[np.ndarray, "h w"], colours: str, size: tuple[int, int]) -> Image.Image:
    import matplotlib

    pixels = matplotlib.colormaps[colours](np.clip(levels, 0, 1), bytes=True)[..., :3]
    return Image.fromarray(pixels).resize(size, Image.Resampling.BOX)
