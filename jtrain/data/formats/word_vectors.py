"""Reading pretrained word vectors, to initialise an embedding table."""

import logging
import os

import numpy as np
from jaxtyping import Float

from jtrain.data.formats import text
from jtrain.data.vocabulary import Vocabulary
from jtrain.errors import InputError

logger = logging.getLogger(__name__)


def read_word_vectors(file: str, vocabulary: Vocabulary) -> Float[np.ndarray, "words d"]:
    """Return one vector for each id of `vocabulary`.

    `file` is a .npy array with a row for each id, or a text file from word2vec, fastText or GloVe. Words missing from a
    text file get random vectors of the same scale.
    """
    path = os.path.expanduser(file)
    try:
        vectors = np.load(path).astype(np.float32) if path.endswith(".npy") else _read_text_vectors(path, vocabulary)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{file} cannot be read as word vectors, in .npy or UTF-8 text: {error}") from None
    if vectors.ndim != 2 or len(vectors) != len(vocabulary):
        raise InputError(
            f"{file} is {list(vectors.shape)}, but needs a row for each of the {len(vocabulary):,} ids, the four "
            "reserved ones included. Set data.vocabulary to the words that it was made for."
        )
    if not np.isfinite(vectors).all():
        raise InputError(f"{file} holds numbers that are not finite.")
    return vectors


def _read_text_vectors(path: str, vocabulary: Vocabulary) -> Float[np.ndarray, "words d"]:
    """These files can be gigabytes long, so only the rows of the vocabulary's words are parsed."""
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
