"""Questions as padded examples."""

import logging
import zlib
from collections.abc import Collection

import numpy as np
from jaxtyping import Int

from jtrain.data.buckets import choose_boundaries
from jtrain.data.source import Example, Source
from jtrain.data.vocabulary import PAD
from jtrain.errors import InputError
from jtrain.recipes.clevr.letters import Letters
from jtrain.recipes.clevr.masks import Masks
from jtrain.recipes.clevr.model import Vocabularies
from jtrain.recipes.clevr.questions import Questions
from jtrain.recipes.clevr.stores import Store
from jtrain.recipes.clevr.tokens import VOCABULARY_KEYS

logger = logging.getLogger(__name__)

_UNKNOWN_MEANS = {
    "words": "words that the model lacks, which become <UNK>",
    "functions": "functions that the model lacks, which become <UNK>",
    "answers": "answers that the model cannot give",
}


class QuestionSource(Source):
    """An example has `question`, `program` and `answer`, as far as `needs` names their vocabularies, and `image`.

    Masks add `region`, and letters add `letters` and `places`.
    """

    def __init__(
        self,
        questions: Questions,
        store: Store | None,
        vocabularies: Vocabularies,
        needs: Collection[str],
        buckets: int,
        masks: Masks | None = None,
        letters: Letters | None = None,
    ) -> None:
        if lacking := [VOCABULARY_KEYS[name] for name in needs if name not in questions.tokens]:
            raise InputError(
                f"{questions.origin} has no {lacking[0]}s, which this model needs here." + _REMEDIES[lacking[0]]
            )
        self.questions, self.store, self.masks, self.letters = questions, store, masks, letters
        self._ids = {
            VOCABULARY_KEYS[name]: questions.tokens[name].renumber(getattr(vocabularies, name)) for name in needs
        }
        lengths = {name: _lengths(ids) for name, ids in self._ids.items()}
        leading = lengths["question" if "question" in lengths else "program"]
        self._buckets = np.searchsorted(choose_boundaries(leading, buckets, 1), leading)
        self._widths = [
            {name: own[self._buckets == bucket].max() for name, own in lengths.items()}
            for bucket in range(self._buckets.max() + 1)
        ]

    def sample(
        self, rows: Int[np.ndarray, " rows"], vocabularies: Vocabularies, needs: Collection[str]
    ) -> "QuestionSource":
        return QuestionSource(self.questions.select(rows), self.store, vocabularies, needs, 1, self.masks, self.letters)

    def __len__(self) -> int:
        return len(self.questions)

    def buckets(self) -> Int[np.ndarray, " n"]:
        return self._buckets

    def example(self, index: int, rng: np.random.Generator | None) -> Example:
        widths = self._widths[self._buckets[index]]
        example = {
            name: ids[index, 0] if name == "answer" else ids[index, : widths[name]] for name, ids in self._ids.items()
        }
        image = int(self.questions.images[index])
        example |= {"region": self.masks.read(self.questions, index)} if self.masks else {}
        example |= self.letters.example(image) if self.letters else {}
        return example | ({"image": self.store.read(image)} if self.store else {})

    def fingerprint(self) -> str:
        checksum = 0
        # Features that are computed again on another machine differ in their last bits, so only their shape counts.
        more = self.store.shape if self.store else (), self.letters.ids if self.letters else ()
        for part in (*self._ids.values(), self.questions.images, self.questions.targets, *more):
            checksum = zlib.crc32(np.asarray(part, np.int32).tobytes(), checksum)
        return f"{len(self)} questions, checksum {checksum:08x}"


_REMEDIES = {
    "question": "",
    "program": " Without programs, train model.architecture=joint from a trained generator, or a baseline.",
    "answer": " Use `jtrain predict` on a test split, and model.task=expressions on referring expressions.",
}


def report_unknown(questions: Questions, vocabularies: Vocabularies, needs: Collection[str]) -> None:
    for name in needs:
        counts, known = questions.tokens[name].counts(), set(getattr(vocabularies, name).tokens)
        if unknown := [(token, count) for token, count in counts.most_common() if token not in known]:
            listed = ", ".join(f"{token!r} ({count})" for token, count in unknown[:10]) + ", ..." * (len(unknown) > 10)
            logger.warning("%s has %d %s: %s", questions.origin, len(unknown), _UNKNOWN_MEANS[name], listed)


def _lengths(ids: Int[np.ndarray, "n t"]) -> Int[np.ndarray, " n"]:
    return ids.shape[1] - (ids[:, ::-1] != PAD).argmax(1)
