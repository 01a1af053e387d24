"""Rows of tokens as arrays, questions as words, and the original's vocabulary files."""

import collections
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jtrain.data import text
from jtrain.data.buckets import round_up_coarsely
from jtrain.data.vocabulary import END, PAD, RESERVED, START, Vocabulary
from jtrain.errors import InputError
from jtrain.recipes.clevr.programs import MOST_TOKENS, RESERVED_TOKENS

_FEWEST_TOKENS = 32
VOCABULARY_KEYS = {"words": "question", "functions": "program", "answers": "answer"}
"""Our name for each vocabulary, and the original's."""


class Tokens(NamedTuple):
    """Padded rows of ids, with the vocabulary that they are in. Questions and programs have a start and an end."""

    ids: Int[np.ndarray, "n t"]
    vocabulary: Vocabulary

    @classmethod
    def of(cls, rows: Sequence[Sequence[str]], wrap: bool = True) -> "Tokens":
        vocabulary = Vocabulary(sorted({*itertools.chain.from_iterable(rows)}))
        ids = np.full((len(rows), max(map(len, rows), default=0) + 2 * wrap), PAD, np.int32)
        for padded, row in zip(ids, rows, strict=True):
            padded[: len(row) + 2 * wrap] = [START, *vocabulary.encode(row), END] if wrap else vocabulary.encode(row)
        return cls(ids, vocabulary)

    def select(self, rows: Int[np.ndarray, " rows"]) -> "Tokens":
        return self._replace(ids=self.ids[rows])

    def counts(self) -> collections.Counter[str]:
        counts = np.bincount(self.ids.ravel(), minlength=len(self.vocabulary))[RESERVED:].tolist()
        return +collections.Counter(dict(zip(self.vocabulary.tokens, counts, strict=True)))

    def renumber(self, vocabulary: Vocabulary) -> Int[np.ndarray, "n t"]:
        return np.array([*range(RESERVED), *vocabulary.encode(self.vocabulary.tokens)], np.int32)[self.ids]

    def row(self, index: int) -> list[str]:
        return spell(self.ids[index], self.vocabulary)


def spell(ids: Iterable[int], vocabulary: Vocabulary) -> list[str]:
    """Return a row's tokens, without the start, the padding, and the end if that comes last."""
    kept = np.trim_zeros([int(index) for index in ids], "b")
    return vocabulary.spell(kept[kept[:1] == [START] : len(kept) - (kept[-1:] == [END])], RESERVED_TOKENS)


def padded(tokens: Sequence[str], vocabulary: Vocabulary) -> Int[np.ndarray, " t"]:
    """Return one row's ids, at one of a few lengths."""
    if len(tokens) > MOST_TOKENS:
        raise InputError(f"A question or program may have at most {MOST_TOKENS} words.")
    ids = [
        START,
        *(RESERVED_TOKENS.index(x) if x in RESERVED_TOKENS else vocabulary.encode([x])[0] for x in tokens),
        END,
    ]
    return np.pad(np.array(ids, np.int32), (0, round_up_coarsely(len(ids), _FEWEST_TOKENS) - len(ids)))


def split_question(question: str) -> list[str]:
    """Split as the original does, which keeps case, and makes an empty word of a doubled space."""
    question = re.sub(r"\s", " ", question)
    return question.replace(";", " ;").replace(",", " ,").replace("?", "").replace(".", "").split(" ")


def split_typed(question: str, vocabulary: Vocabulary) -> list[str]:
    """Split a question as people type it, with any spacing and case."""
    known = set(vocabulary.tokens)
    words = " ".join(split_question(text.normalise(question))).split()
    forms = [
        (word.lower(), word) if index else (word.capitalize(), word, word.lower()) for index, word in enumerate(words)
    ]
    return [next((form for form in each if form in known), word) for each, word in zip(forms, words, strict=True)]


def read_vocabularies(content: Any, origin: str) -> dict[str, list[str]]:
    """Return the tokens of each vocabulary that the original's `vocab` has, without the reserved ones."""
    found = {}
    for name, theirs in VOCABULARY_KEYS.items():
        if isinstance(content, Mapping) and name == "words" and "refexp_token_to_idx" in content:
            theirs = "refexp"
        if isinstance(content, Mapping) and isinstance(ids := content.get(f"{theirs}_token_to_idx"), Mapping):
            by_id = {index: token for token, index in ids.items() if isinstance(index, int)}
            tokens = [by_id.get(index) for index in range(len(ids))]
            if None in tokens or tuple(tokens[:RESERVED]) != RESERVED_TOKENS:
                raise InputError(
                    f"{origin}: {theirs}_token_to_idx must use each id from 0 up once, the first four for "
                    f"{', '.join(RESERVED_TOKENS)}."
                )
            found[name] = [*map(str, tokens[RESERVED:])]
    if not found:
        raise InputError(f"{origin} is not a vocabulary: it has no question_token_to_idx or program_token_to_idx.")
    return found
