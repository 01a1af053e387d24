"""Captioning a user's clips, and writing DCASE submission files."""

import csv
import io
import logging
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jtrain.contract.recipe import Infer, Row
from jtrain.data.pipeline.buckets import round_up_coarsely
from jtrain.data.source import Example
from jtrain.data.vocabulary import Vocabulary
from jtrain.errors import InputError
from jtrain.evaluation.prediction import Request, is_file_content, predict_in_order, read_content
from jtrain.recipes.caption.config import CaptionConfig
from jtrain.recipes.caption.data.audio import Audio, AudioFile
from jtrain.recipes.caption.data.audio_index import LIST_SUFFIXES, list_audio
from jtrain.recipes.caption.data.captions import RESERVED_WORDS, detokenize
from jtrain.recipes.caption.data.frontend import FrontEnd
from jtrain.recipes.caption.data.preprocess import Preprocessor
from jtrain.storage.output_file import NamedFile

logger = logging.getLogger(__name__)

_MIN_FRAMES = 64


def predict_clips(
    inputs: Iterable[Any],
    infer: Infer,
    settings: CaptionConfig,
    front_end: FrontEnd,
    preprocess: Preprocessor,
    vocabulary: Vocabulary,
) -> Iterator[Row]:
    """Yield a row for each clip. An input is an audio file or its content, a folder or list of clips, or samples."""

    def prepare(row: Row, clip: Audio | np.ndarray | bytes) -> Request:
        clip = front_end.read(clip) if isinstance(clip, bytes) else clip
        frames = clip.frames(front_end) if isinstance(clip, Audio) else front_end.log_mel(clip)
        example = preprocess(frames, _padded_length(len(frames), preprocess))
        return Request(example, lambda output: describe(output, vocabulary, settings.data.language))

    rows = predict_in_order(_list_clips(inputs, settings.data.root), prepare, infer, in_threads=True)
    if not settings.predict.submission:
        return rows
    file = NamedFile(settings.predict.submission, "--submission")
    file.check()
    return _write_submission(rows, file)


def silent_clips(front_end: FrontEnd, preprocess: Preprocessor) -> list[Example]:
    """Return an example of each length that `predict_clips` pads to."""
    most_frames = 1 + int(front_end.max_seconds * front_end.rate) // front_end.hop
    sizes = {_padded_length(frames, preprocess) for frames in range(1, most_frames + 1)}
    return [preprocess(np.zeros((1, front_end.mels), np.float32), size) for size in sorted(sizes)]


def output_words(output: Example, vocabulary: Vocabulary) -> list[str]:
    """Return the words that the model generated, without the end token."""
    count = int(output["lengths"]) - (not output["truncated"])
    return vocabulary.to_tokens(output["tokens"][:count].tolist(), RESERVED_WORDS)


def describe(output: Example, vocabulary: Vocabulary, language: str) -> Row:
    """Return the fields of a clip's row. `confidence` is the mean probability of the generated tokens."""
    return {
        "caption": detokenize(output_words(output, vocabulary), language),
        "confidence": float(output["probabilities"][: output["lengths"]].mean()),
        "truncated": bool(output["truncated"]),
    }


def _padded_length(frames: int, preprocess: Preprocessor) -> int:
    return round_up_coarsely(frames, max(_MIN_FRAMES, preprocess.stride))


def _list_clips(inputs: Iterable[Any], root: str | None) -> Iterator[tuple[str | int, Audio | np.ndarray | bytes]]:
    """Yield each clip with its name. One without a path is named by its position."""
    for position, item in enumerate(inputs):
        if isinstance(item, np.ndarray) and item.ndim == 1 and item.dtype.kind == "f":
            yield position, item
        elif is_file_content(item):
            yield position, read_content(item)
        elif not isinstance(item, str | os.PathLike):
            raise InputError(
                "An input must be a path, bytes, an open file, or a 1-D array of floating-point samples at audio.rate."
            )
        elif os.path.isdir(path := os.fspath(item)) or path.lower().endswith(LIST_SUFFIXES):
            listed = list(list_audio(path, root))
            if not listed:
                # A folder or list without clips is tried as an audio file, so that it gets a row with an error.
                yield path, AudioFile(path)
            for name, audio in listed:
                yield audio.path if isinstance(audio, AudioFile) else name, audio
        else:
            yield path, AudioFile(path)


def _write_submission(rows: Iterable[Row], file: NamedFile) -> Iterator[Row]:
    """Yield the rows unchanged, and then write their captions in the format that DCASE's scorer reads."""
    captions: dict[str, str] = {}
    for row in rows:
        if "caption" in row:
            if (name := os.path.basename(str(row["input"]))) in captions:
                raise InputError(f"Two inputs are named {name}, which a submission could not tell apart.")
            captions[name] = row["caption"]
        yield row
    if captions:
        table = [("file_name", "caption_predicted"), *captions.items()]
        csv.writer(content := io.StringIO(), lineterminator="\n").writerows(table)
        file.write(content.getvalue().encode(errors="surrogateescape"))
        logger.info("Wrote %d captions to %s.", len(captions), file)
