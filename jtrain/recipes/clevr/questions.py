"""Questions or referring expressions, from CLEVR's JSON in either dialect, and from the originals' HDF5."""

import dataclasses
import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import h5py
import numpy as np
from jaxtyping import Int

from jtrain.data import cache, text
from jtrain.data.handles import open_hdf5
from jtrain.data.vocabulary import Vocabulary
from jtrain.errors import InputError
from jtrain.recipes.clevr import programs
from jtrain.recipes.clevr.symbolic import spell_answer
from jtrain.recipes.clevr.tokens import VOCABULARY_KEYS, Tokens, split_question

HDF5 = (".h5", ".hdf5")
SUFFIXES = (".json", ".json.gz", *HDF5)
ABSENT = -1
"""The family, image or target of a question that names none."""
MOST_OBJECTS = 63


class Record(NamedTuple):
    words: Sequence[str]
    functions: Sequence[str] | None
    answers: Sequence[str] | None
    image: int = ABSENT
    image_name: str = ""
    family: int = ABSENT
    target: int = ABSENT


@dataclasses.dataclass(frozen=True)
class Questions:
    origin: str
    tokens: Mapping[str, Tokens]
    """`words`, and `functions` and `answers` where the file has them."""
    numbers: Int[np.ndarray, " n"]
    """Each question's place in its file."""
    images: Int[np.ndarray, " n"]
    families: Int[np.ndarray, " n"]
    targets: Int[np.ndarray, " n"]
    """The objects that an expression means, as bits."""
    image_names: Mapping[int, str]

    def __len__(self) -> int:
        return len(self.numbers)

    def select(self, rows: Int[np.ndarray, " rows"]) -> "Questions":
        tokens = {name: column.select(rows) for name, column in self.tokens.items()}
        return Questions(
            self.origin,
            tokens,
            self.numbers[rows],
            self.images[rows],
            self.families[rows],
            self.targets[rows],
            self.image_names,
        )


def as_bits(objects: Sequence[int] | int) -> int:
    chosen = {objects} if isinstance(objects, int) else set(objects)
    if not all(0 <= index < MOST_OBJECTS for index in chosen):
        raise ValueError(f"an object's index must be from 0 to {MOST_OBJECTS - 1}")
    return sum(1 << index for index in chosen)


def gather(records: Sequence[Record], origin: str) -> Questions:
    tokens, names = {}, dict[int, str]()
    for name, theirs in VOCABULARY_KEYS.items():
        rows = [getattr(record, name) for record in records]
        if all(rows):
            tokens[name] = Tokens.of(rows, wrap=name != "answers")
        elif any(rows):
            raise InputError(f"{origin}, question {rows.index(None)}: it has no {theirs}, though others do.")
    for number, record in enumerate(records):
        if record.image_name and names.setdefault(record.image, record.image_name) != record.image_name:
            raise InputError(
                f"{origin}, question {number}: {record.image_name} and {names[record.image]} need an image_index each."
            )
    images, families, targets = np.array([(record.image, record.family, record.target) for record in records]).T
    return Questions(origin, tokens, np.arange(len(records)), images, families, targets, names)


def cached(key: str, origin: str, make: Callable[[], Sequence[Record]]) -> Questions:
    """CLEVR's own training file takes a minute to parse."""
    if saved := cache.read_scan(key := f"questions 2: {key}"):
        vocabularies, names = json.loads(saved["texts"].tobytes())
        tokens = {name: Tokens(saved[name], Vocabulary(listed)) for name, listed in vocabularies.items()}
        return Questions(
            origin,
            tokens,
            np.arange(len(saved["images"])),
            saved["images"],
            saved["families"],
            saved["targets"],
            dict(names),
        )
    found = gather(make(), origin)
    texts = {name: column.vocabulary.tokens for name, column in found.tokens.items()}, [*found.image_names.items()]
    arrays = {name: column.ids for name, column in found.tokens.items()} | {
        "images": found.images,
        "families": found.families,
        "targets": found.targets,
    }
    cache.write_scan(key, arrays | {"texts": np.frombuffer(json.dumps(texts).encode(), np.uint8)})
    return found


def read_questions(file: str, vocabularies: Callable[[], Mapping[str, Sequence[str]]]) -> Questions:
    """An HDF5 file holds only ids, so `vocabularies` is asked what those of this file mean."""
    if not os.path.isfile(file):
        raise InputError(f"{file}: there is no such file.")
    if file.lower().endswith(HDF5):
        return _read_hdf5(file, vocabularies())
    return cached(str(cache.file_stamp(file)), file, lambda: _read_records(file))


def _read_records(file: str) -> list[Record]:
    def shrink(entry: dict[str, Any]) -> Any:
        """Done while parsing, since CLEVR's millions of nodes would take gigabytes as dictionaries."""
        try:
            return _record(entry) if "question" in entry or "refexp" in entry else entry
        except KeyError as error:
            return ValueError(f"a node of its program lacks {error}")
        except (TypeError, AttributeError, ValueError) as error:
            return ValueError(error if type(error) is ValueError else f"a field is of the wrong kind ({error})")

    content = text.read_json(file, shrink)
    records = content.get("questions", content.get("refexps")) if isinstance(content, dict) else None
    if not (isinstance(records, list) and records):
        raise InputError(f'{file} must hold {{"questions": [{{"question": ..., "image_index": ...}}, ...]}}.')
    for number, record in enumerate(records):
        if not isinstance(record, Record):
            raise InputError(
                f"{file}, question {number}: {record if isinstance(record, ValueError) else 'it has no text'}."
            )
    return records


def _record(entry: dict[str, Any]) -> Record:
    noun = "question" if "question" in entry else "refexp"
    words = split_question(text.normalise(entry[noun]).strip())
    if not any(words) or len(words) > programs.MOST_TOKENS:
        raise ValueError(f"it must have from 1 to {programs.MOST_TOKENS} words")
    image, family, answer = map(entry.get, ("image_index", f"{noun}_family_index", "answer"))
    meant = entry["program"][-1].get("_output") if noun == "refexp" and entry.get("program") else None
    return Record(
        [*map(sys.intern, words)],
        [*map(sys.intern, programs.from_nodes(entry["program"]))] if entry.get("program") else None,
        None if answer is None else [spell_answer(answer)],
        ABSENT if image is None else int(image),
        sys.intern(entry.get("image_filename") or ""),
        ABSENT if family is None else int(family),
        ABSENT if meant is None else as_bits(meant),
    )


def _read_hdf5(file: str, vocabularies: Mapping[str, Sequence[str]]) -> Questions:
    wanted = "questions", "programs", "answers", "image_idxs", "question_families"
    with open_hdf5(file) as opened:
        stored = dict(zip(wanted, wanted, strict=True))
        if "refexps" in opened:
            # Its answers are masks, which are read one at a time.
            stored = {name: name.replace("question", "refexp") for name in wanted if name != "answers"}
        arrays = {name: opened[key][()] for name, key in stored.items() if isinstance(opened.get(key), h5py.Dataset)}
    if not np.size(arrays.get("questions", [])):
        raise InputError(f"{file} has no data set `questions`. If it holds features, name it in data.images.")
    if "words" not in vocabularies:
        raise InputError(f"{file} holds only ids. Name the vocab.json that explains them in data.vocabulary.")
    count, tokens = len(np.atleast_1d(arrays["questions"])), {}
    # The original writes an empty array, or none, for what a split lacks.
    arrays = {name: array for name, array in arrays.items() if array.size}
    for name, array in arrays.items():
        if array.dtype.kind not in "iu" or array.shape[:1] != (count,) or array.ndim != 1 + (name in wanted[:2]):
            raise InputError(f"{file}: {name} is {array.dtype} {list(array.shape)}, not ids for {count:,} questions.")
    for name, theirs in VOCABULARY_KEYS.items():
        if (ids := arrays.get(f"{theirs}s")) is not None and name in vocabularies:
            vocabulary = Vocabulary(vocabularies[name])
            if ids.min() < 0 or ids.max() >= len(vocabulary):
                raise InputError(
                    f"{file}: {theirs}s has ids from {ids.min()} to {ids.max()}, but the vocabulary has only "
                    f"{len(vocabulary)}. Name the vocab.json that it was written with in data.vocabulary."
                )
            tokens[name] = Tokens(ids.astype(np.int32).reshape(count, -1), vocabulary)
    images, families = (arrays.get(name, np.full(count, ABSENT)) for name in wanted[3:])
    return Questions(file, tokens, np.arange(count), images, families, np.full(count, ABSENT), {})
