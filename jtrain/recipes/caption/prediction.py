"""Captions for a user's clips, and DCASE submission files."""

import csv
import io
import logging
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from etils import epath

from jtrain.core.inference import infer_in_order
from jtrain.core.recipe import Infer
from jtrain.data.buckets import round_up_coarsely
from jtrain.data.source import Example
from jtrain.data.vocabulary import Vocabulary
from jtrain.errors import InputError
from jtrain.recipes.caption import library
from jtrain.recipes.caption.data import Framing
from jtrain.recipes.caption.frontend import ClipError, FrontEnd
from jtrain.recipes.caption.sounds import Sound, SoundFile
from jtrain.recipes.caption.words import RESERVED_WORDS, join_words
from jtrain.runs.folder import write_whole

logger = logging.getLogger(__name__)

Row = dict[str, Any]

_FEWEST_FRAMES = 64


def read_words(output: Example, vocabulary: Vocabulary) -> list[str]:
    count = int(output["lengths"]) - (not output["truncated"])
    return vocabulary.spell(output["tokens"][:count].tolist(), RESERVED_WORDS)


def describe(output: Example, vocabulary: Vocabulary, language: str) -> Row:
    return {
        "caption": join_words(read_words(output, vocabulary), language),
        "confidence": float(output["probabilities"][: output["lengths"]].mean()),
        "truncated": bool(output["truncated"]),
    }


def hear(
    inputs: Iterable[Any], infer: Infer, front_end: FrontEnd, framing: Framing, root: str | None
) -> Iterator[tuple[str | int, Example | str]]:
    """Yield each clip's name with the model's outputs or, if it cannot be used, the reason."""

    def prepare(sound: Sound | np.ndarray) -> Example | str:
        try:
            frames = sound.frames(front_end) if isinstance(sound, Sound) else front_end.log_mel(sound)
        except ClipError as error:
            return str(error)
        return framing(frames, round_up_coarsely(len(frames), max(_FEWEST_FRAMES, framing.stride)))

    return infer_in_order(((name, prepare(sound)) for name, sound in _expand(inputs, root)), infer)


def _expand(inputs: Iterable[Any], root: str | None) -> Iterator[tuple[str | int, Sound | np.ndarray]]:
    for position, item in enumerate(inputs):
        if isinstance(item, np.ndarray) and item.ndim == 1 and item.dtype.kind == "f":
            yield position, item
        elif not isinstance(item, str | os.PathLike):
            raise InputError("An input must be a path, or a 1-D array of floating-point samples at audio.rate.")
        elif os.path.isdir(path := os.fspath(item)):
            sounds = [sound for _, sound in library.list_sounds(path, root)] or [SoundFile(path)]
            yield from ((str(sound), sound) for sound in sounds)
        elif library.is_collection(path):
            listed = library.list_sounds(path, root)
            yield from ((sound.path if isinstance(sound, SoundFile) else name, sound) for name, sound in listed)
        else:
            yield path, SoundFile(path)


def write_submission(rows: Iterable[Row], file: str) -> Iterator[Row]:
    """Pass the rows on, and then write their captions as DCASE's scorer reads them."""
    captions: dict[str, str] = {}
    for row in rows:
        if "caption" in row:
            if (name := os.path.basename(str(row["input"]))) in captions:
                raise InputError(f"Two inputs are named {name}, which a submission could not tell apart.")
            captions[name] = row["caption"]
        yield row
    if captions:
        csv.writer(content := io.StringIO(), lineterminator="\n").writerows(
            [("file_name", "caption_predicted"), *captions.items()]
        )
        write_whole(epath.Path(os.path.expanduser(file)), content.getvalue().encode(errors="surrogateescape"))
        logger.info("Wrote %d captions to %s.", len(captions), file)
