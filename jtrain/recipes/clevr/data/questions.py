"""Reads questions or referring expressions from CLEVR's JSON, in either dialect, and from the originals' HDF5."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jtrain.data import cache
from jtrain.data.formats import text
from jtrain.data.formats.handles import open_hdf5
from jtrain.data.vocabulary import Vocabulary
from jtrain.errors import InputError
from jtrain.recipes.clevr import programs
from jtrain.recipes.clevr.config import ClevrDataConfig
from jtrain.recipes.clevr.data import paths, symbolic
from jtrain.recipes.clevr.data.dataset import ABSENT, QuestionDataset
from jtrain.recipes.clevr.data.tokens import VOCABULARY_KEYS, Tokens, find_vocabularies, split_question

MAX_OBJECTS = 63


class Record(NamedTuple):
    """One entry of a file. A malformed one has only its `fault`."""

    words: Sequence[str] = ()
    functions: Sequence[str] = ()
    answers: Sequence[str] = ()
    image: int = ABSENT
    image_name: str = ""
    family: int = ABSENT
    target: int = ABSENT
    fault: str = ""


def to_bitmask(objects: Sequence[int] | int) -> int:
    """Return an integer in which the bit of each object's index is set."""
    chosen = {objects} if isinstance(objects, int) else set(objects)
    if not all(0 <= index < MAX_OBJECTS for index in chosen):
        raise ValueError(f"an object's index must be from 0 to {MAX_OBJECTS - 1}")
    return sum(1 << index for index in chosen)


def read_questions(file: str, data: ClevrDataConfig, assets: Mapping[str, Any]) -> QuestionDataset:
    """Read a JSON or HDF5 file. The ids in HDF5 are those of a vocab.json or, without one, of the model's `assets`."""
    if not os.path.isfile(file):
        raise InputError(f"{file}: there is no such file.")
    if paths.is_hdf5(file):
        dataset = _read_hdf5(file, find_vocabularies(data.vocabulary, file) or assets)
    else:
        dataset = cached_questions(file, file, lambda: _read_json(file), data.cache_gb)
    dataset.cache_gb = data.cache_gb
    return dataset


def cached_questions(
    name: str, origin: str, make_records: Callable[[], Iterable[Record]], cache_gb: float
) -> QuestionDataset:
    """Make a data set from records, through the cache, because CLEVR's training file takes a minute to parse."""
    stamp = cache.file_stamp(origin)
    entry = cache.cached(f"clevr questions {name}", lambda: _to_arrays([*make_records()]), stamp, cache_gb)
    tokens = {column: Tokens(entry[column], Vocabulary(listed)) for column, listed in entry["vocabularies"].items()}
    images, families, targets = entry["indices"]
    return QuestionDataset(origin, tokens, images, families, targets, dict(entry["names"]), dict(entry["faults"]))


def _to_arrays(records: Sequence[Record]) -> cache.Entry:
    entry: cache.Entry = {"vocabularies": {}}
    faults, names = dict[int, str](), dict[int, str]()
    for name, field in VOCABULARY_KEYS.items():
        if any(rows := [getattr(record, name) for record in records]):
            entry[name], vocabulary = Tokens.of(rows, wrap=name != "answers")
            entry["vocabularies"][name] = vocabulary.tokens
            faults |= {row: f"it has no {field}, though others do" for row, tokens in enumerate(rows) if not tokens}
    for row, record in enumerate(records):
        if record.fault:
            faults[row] = record.fault
        elif record.image_name and names.setdefault(record.image, record.image_name) != record.image_name:
            faults[row] = f"{record.image_name} and {names[record.image]} need an image_index each"
    indices = np.array([(record.image, record.family, record.target) for record in records]).T
    return entry | {"indices": indices, "names": [*names.items()], "faults": [*faults.items()]}


def _read_json(file: str) -> list[Record]:
    content = text.read_json(file, _parse_object)
    records = content.get("questions", content.get("refexps")) if isinstance(content, dict) else None
    if not (isinstance(records, list) and records):
        raise InputError(f'{file} must hold {{"questions": [{{"question": ..., "image_index": ...}}, ...]}}.')
    return [record if isinstance(record, Record) else Record(fault="it has no text") for record in records]


def _parse_object(entry: dict[str, Any]) -> Any:
    """Convert each question while the file is parsed. As dictionaries, CLEVR's program nodes would take gigabytes."""
    try:
        return _parse_question(entry) if "question" in entry or "refexp" in entry else entry
    except KeyError as error:
        return Record(fault=f"a node of its program lacks {error}")
    except (TypeError, AttributeError, ValueError) as error:
        return Record(fault=str(error) if type(error) is ValueError else f"a field is of the wrong kind ({error})")


def _parse_question(entry: dict[str, Any]) -> Record:
    noun = "question" if "question" in entry else "refexp"
    words = split_question(text.normalise(entry[noun]).strip())
    if not any(words) or len(words) > programs.MAX_TOKENS:
        raise ValueError(f"it must have from 1 to {programs.MAX_TOKENS} words")
    image, family, answer, nodes = map(entry.get, ("image_index", f"{noun}_family_index", "answer", "program"))
    target = nodes[-1].get("_output") if noun == "refexp" and nodes else None
    return Record(
        [*map(sys.intern, words)],
        [*map(sys.intern, programs.from_nodes(nodes))] if nodes else (),
        () if answer is None else [symbolic.format_answer(answer)],
        ABSENT if image is None else int(image),
        sys.intern(entry.get("image_filename") or ""),
        ABSENT if family is None else int(family),
        ABSENT if target is None else to_bitmask(target),
    )


def _read_hdf5(file: str, vocabularies: Mapping[str, Sequence[str]]) -> QuestionDataset:
    import h5py

    wanted = "questions", "programs", "answers", "image_idxs", "question_families"
    with open_hdf5(file) as opened:
        # The answers of referring expressions are masks, which are read later, one at a time.
        keys = ("refexps", "programs", None, "image_idxs", "refexp_families") if "refexps" in opened else wanted
        stored = {name: key and opened.get(key) for name, key in zip(wanted, keys, strict=True)}
        # The original writes an empty array, or none, for what a split lacks.
        arrays = {name: np.atleast_1d(x) for name, x in stored.items() if isinstance(x, h5py.Dataset) and x.size}
    if "questions" not in arrays:
        raise InputError(f"{file} has no data set `questions`. If it holds features, name it in data.images.")
    if not vocabularies.get("words"):
        raise InputError(f"{file} holds only ids. Name the vocab.json that explains them in data.vocabulary.")
    count, tokens = len(arrays["questions"]), {}
    for name, array in arrays.items():
        if array.dtype.kind not in "iu" or len(array) != count or array.ndim != (2 if name in wanted[:2] else 1):
            raise InputError(f"{file}: {name} is {array.dtype} {list(array.shape)}, not ids for {count:,} questions.")
    for name, field in VOCABULARY_KEYS.items():
        if (ids := arrays.get(f"{field}s")) is not None and vocabularies.get(name):
            vocabulary = Vocabulary(vocabularies[name])
            if ids.min() < 0 or ids.max() >= len(vocabulary):
                raise InputError(
                    f"{file}: {field}s has ids from {ids.min()} to {ids.max()}, but the vocabulary has only "
                    f"{len(vocabulary)}. Name the vocab.json that it was written with in data.vocabulary."
                )
            tokens[name] = Tokens(ids.astype(np.int32).reshape(count, -1), vocabulary)
    absent = np.full(count, ABSENT)
    images, families = (arrays.get(name, absent) for name in wanted[3:])
    return QuestionDataset(file, tokens, images, families, absent, {}, {})
