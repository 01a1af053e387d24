"""Captions as words, and vocabulary files."""

import collections
import os
import re
import unicodedata
from collections.abc import Sequence

from jtrain.data import text
from jtrain.data.vocabulary import RESERVED
from jtrain.errors import InputError

Words = tuple[str, ...]

RESERVED_WORDS = ("<pad>", "<start>", "<end>", "<unk>")
# The original's marks, and the forms that word processors turn them into.
_ENGLISH_MARKS = re.compile("[,.():;?!\"'\u2018\u2019\u201c\u201d\u2026]")
_INVISIBLE = re.compile("[\u00ad\u200b\u2060\ufeff]")


def split_words(caption: str, language: str) -> Words:
    """English is split at spaces and punctuation, in lower case. Chinese is split into characters."""
    caption = _INVISIBLE.sub("", text.normalise(caption))
    if language == "zh":
        return tuple(character for character in caption if unicodedata.category(character)[0] not in "PZC")
    return tuple(_ENGLISH_MARKS.sub(" ", caption.lower()).split())


def join_words(words: Sequence[str], language: str) -> str:
    return ("" if language == "zh" else " ").join(words)


def read_vocabulary(file: str) -> list[str]:
    """Read one word a line, in the order of their ids. The four reserved words may come first."""
    if file.endswith((".pkl", ".pickle", ".pth")):
        raise InputError(
            f"{file} is a pickle, which jtrain never opens. Leave data.vocabulary unset and name the captions that "
            "it was built from in data.train, which gives the same ids, or list its words one a line."
        )
    words = [word for line in text.read_lines(os.path.expanduser(file)) if (word := text.normalise(line.strip()))]
    words = words[RESERVED:] if tuple(words[:RESERVED]) == RESERVED_WORDS else words
    for word, count in collections.Counter(words).items():
        if count > 1 or len(word.split()) > 1 or word in RESERVED_WORDS:
            raise InputError(
                f"{file} must list each word once, one a line, but has {word[:40]!r}" + " twice" * (count > 1) + "."
            )
    if not words:
        raise InputError(f"{file} lists no words.")
    return words
