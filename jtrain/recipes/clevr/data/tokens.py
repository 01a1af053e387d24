"""Tokenization, rows of token ids, and the original's vocabulary files."""

import collections
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jtrain.data.dataset import Digests, Rows, digests
from jtrain.data.formats import text
from jtrain.data.pipeline.buckets import round_up_coarsely
from jtrain.data.vocabulary import END, PAD, RESERVED, START, Vocabulary
from jtrain.errors import InputError
from jtrain.recipes.clevr.data.paths import is_hdf5
from jtrain.recipes.clevr.programs import MAX_TOKENS, RESERVED_TOKENS

_MIN_LENGTH = 32
VOCABULARY_KEYS = {"words": "question", "functions": "program", "answers": "answer"}
"""Each vocabulary's name, and the name of the field that it encodes, which is also the original's name for it."""


class Vocabularies(NamedTuple):
    """The tokens of questions, of programs and of answers."""

    words: Vocabulary
    functions: Vocabulary
    answers: Vocabulary

    @classmethod
    def from_assets(cls, assets: Mapping[str, Any]) -> "Vocabularies":
        return cls(*(Vocabulary(assets.get(name, [])) for name in cls._fields))


class Tokens(NamedTuple):
    """Padded rows of ids, with the vocabulary that they are in. Questions and programs have a start and an end."""

    ids: Int[np.ndarray, "n t"]
    vocabulary: Vocabulary

    @classmethod
    def of(cls, rows: Sequence[Sequence[str]], wrap: bool = True) -> "Tokens":
        """Encode rows in a vocabulary of their own. `wrap` adds the start and end tokens."""
        vocabulary = Vocabulary(sorted(set().union(*rows)))
        ids = np.full((len(rows), max(map(len, rows)) + 2 * wrap), PAD, np.int32)
        for padded, row in zip(ids, rows, strict=True):
            padded[: len(row) + 2 * wrap] = [START, *vocabulary.encode(row), END] if wrap else vocabulary.encode(row)
        return cls(ids, vocabulary)

    def digests(self, rows: Rows) -> Digests:
        """Identify each row's tokens, whatever their ids and padding are. It is a polynomial hash, for speed."""
        table = digests([*RESERVED_TOKENS, *self.vocabulary.tokens])
        result = np.zeros(len(rows), np.uint64)
        for column in self.ids[rows].T[::-1]:
            result = result * 1_000_003 + table[column] - table[PAD]
        return result

    def counts(self, rows: Rows) -> collections.Counter[str]:
        counts = np.bincount(self.ids[rows].ravel(), minlength=len(self.vocabulary))[RESERVED:].tolist()
        return +collections.Counter(dict(zip(self.vocabulary.tokens, counts, strict=True)))

    def renumber(self, vocabulary: Vocabulary, rows: Rows) -> Int[np.ndarray, "n t"]:
        """Return these rows' ids in another vocabulary."""
        return np.array([*range(RESERVED), *vocabulary.encode(self.vocabulary.tokens)], np.int32)[self.ids[rows]]

    def row(self, index: int) -> list[str]:
        return decode_ids(self.ids[index], self.vocabulary)


def decode_ids(ids: Iterable[int], vocabulary: Vocabulary) -> list[str]:
    """Return a row's tokens, without the start, the padding, and the end if that comes last."""
    kept = np.trim_zeros([int(index) for index in ids], "b")
    return vocabulary.to_tokens(kept[kept[:1] == [START] : len(kept) - (kept[-1:] == [END])], RESERVED_TOKENS)


def encode_padded(tokens: Sequence[str], vocabulary: Vocabulary) -> Int[np.ndarray, " t"]:
    """Return one row's ids, padded to one of a few lengths, so that few shapes are compiled."""
    if len(tokens) > MAX_TOKENS:
        raise InputError(f"A question or program may have at most {MAX_TOKENS} words.")
    known = (RESERVED_TOKENS.index(x) if x in RESERVED_TOKENS else vocabulary.encode([x])[0] for x in tokens)
    ids = np.array([START, *known, END], np.int32)
    return np.pad(ids, (0, round_up_coarsely(len(ids), _MIN_LENGTH) - len(ids)))


def split_question(question: str) -> list[str]:
    """Split as the original does, which keeps case, and makes an empty word of a doubled space."""
    question = re.sub(r"\s", " ", question)
    return question.replace(";", " ;").replace(",", " ,").replace("?", "").replace(".", "").split(" ")


def split_typed_question(question: str, vocabulary: Vocabulary) -> list[str]:
    """Split a question as people type it, with any spacing, and in whichever case the vocabulary has."""
    words: list[str] = []
    for word in filter(None, split_question(text.normalise(question))):
        forms = (word.lower(), word) if words else (word.capitalize(), word, word.lower())
        words.append(next((form for form in forms if form in vocabulary.tokens), word))
    return words


def find_vocabularies(file: str | None, questions_file: str) -> dict[str, list[str]]:
    """Read the vocab.json that `data.vocabulary` names or else, for questions in HDF5, one that is beside them."""
    beside = os.path.join(os.path.dirname(questions_file), "vocab.json")
    if not file and is_hdf5(questions_file) and os.path.isfile(beside):
        file = beside
    return read_vocabularies(text.read_json(file), file) if file else {}


def read_vocabularies(content: Any, origin: str) -> dict[str, list[str]]:
    """Return the tokens of each vocabulary that the original's `vocab` has, without the reserved ones."""
    found, content = {}, content if isinstance(content, Mapping) else {}
    for name, key in VOCABULARY_KEYS.items():
        if name == "words" and "refexp_token_to_idx" in content:
            key = "refexp"
        if isinstance(ids := content.get(f"{key}_token_to_idx"), Mapping):
            by_id = {index: token for token, index in ids.items() if isinstance(index, int)}
            tokens = [by_id.get(index) for index in range(len(ids))]
            if None in tokens or tuple(tokens[:RESERVED]) != RESERVED_TOKENS:
                reserved = ", ".join(RESERVED_TOKENS)
                raise InputError(f"{origin}: {key}_token_to_idx must use each id from 0 up once, first {reserved}.")
            found[name] = [*map(str, tokens[RESERVED:])]
    if not found:
        raise InputError(f"{origin} is not a vocabulary: it has no question_token_to_idx or program_token_to_idx.")
    return found
