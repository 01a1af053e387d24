"""Captions as words, vocabulary files and pretrained word vectors."""

import collections
import logging
import os
import re
import unicodedata
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from jtrain.data import text
from jtrain.data.vocabulary import RESERVED, Vocabulary
from jtrain.errors import InputError

logger = logging.getLogger(__name__)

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


def read_word_vectors(file: str, vocabulary: Vocabulary) -> Float[np.ndarray, "words d"]:
    """Read a .npy array with a row for each id, or the text format of word2vec, fastText and GloVe."""
    path = os.path.expanduser(file)
    try:
        vectors = np.load(path).astype(np.float32) if path.endswith(".npy") else _look_up(path, vocabulary)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{file} cannot be read as word vectors, in .npy or UTF-8 text: {error}") from None
    if vectors.ndim != 2 or len(vectors) != len(vocabulary):
        raise InputError(
            f"{file} is {list(vectors.shape)}, but needs a row for each of the {len(vocabulary):,} ids, the four "
            "reserved ones included. Name the words that it was made for in data.vocabulary."
        )
    if not np.isfinite(vectors).all():
        raise InputError(f"{file} holds numbers that are not finite.")
    return vectors


def _look_up(path: str, vocabulary: Vocabulary) -> Float[np.ndarray, "words d"]:
    """These files run to gigabytes, so only the wanted rows are parsed."""
    wanted, found = set(vocabulary.tokens), {}
    with open(path, encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines):
            word, *rest = line.split(maxsplit=1) or [""]
            is_header = not number and word.isdecimal() and "".join(rest).strip().isdecimal()
            if rest and not is_header and (word := text.normalise(word)) in wanted and word not in found:
                found[word] = np.array(rest[0].split(), np.float32)
    if len({len(vector) for vector in found.values()}) != 1:
        raise ValueError("its rows differ in length." if found else "it has none of the vocabulary's words.")
    known = np.stack(list(found.values()))
    vectors = np.random.default_rng(0).normal(0, known.std(), (len(vocabulary), known.shape[1])).astype(np.float32)
    vectors[vocabulary.encode(found)] = known
    logger.info("%s has vectors for %d of the %d words. The others start at random.", path, len(found), len(wanted))
    return vectors
