"""Answers to a user's questions: about single images, or a whole file of them."""

import io
import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import h5py
import numpy as np
import scipy.special
from etils import epath
from ml_collections import ConfigDict

import jtrain
from jtrain.core.recipe import Infer
from jtrain.data import image_inputs, images
from jtrain.data.buckets import round_up_coarsely
from jtrain.data.source import Example
from jtrain.data.vocabulary import END, START, Vocabulary
from jtrain.errors import InputError, nearest
from jtrain.recipes.clevr import programs, questions, stores
from jtrain.recipes.clevr.data import QuestionSource, report_unknown
from jtrain.recipes.clevr.defaults import has_generator, sees_images
from jtrain.recipes.clevr.metrics import Row, describe
from jtrain.recipes.clevr.model import Vocabularies
from jtrain.recipes.clevr.sets import QuestionSets, usual_address
from jtrain.recipes.clevr.tokens import split_typed
from jtrain.runs.folder import write_whole

logger = logging.getLogger(__name__)

_AT_A_TIME = 256
_FEWEST_TOKENS = 32


class Predictor:
    def __init__(
        self, config: ConfigDict, vocabularies: Vocabularies, sets: QuestionSets, view: stores.View, infer: Infer
    ) -> None:
        self._config, self._vocabularies, self._sets, self._view, self._infer = config, vocabularies, sets, view, infer
        self._takes_programs = config.model.kind == "engine" and not has_generator(config)

    def __call__(self, inputs: Iterable[Any]) -> Iterator[Row]:
        output, kept = self._config.predict.output, list[Example]()
        if output and os.path.exists(output) and not _holds_predictions(output):
            raise InputError(f"{output} exists, and holds something other than predictions. Name another --output.")
        prepared = self._prepare(inputs)
        while chunk := list(itertools.islice(prepared, _AT_A_TIME)):
            results = iter(self._infer([example for _, example in chunk if example]))
            for row, example in chunk:
                result = next(results) if example else None
                kept += [result] if output and result else []
                yield row | describe(result, self._vocabularies) if result else row
        if kept:
            _write_predictions(kept, output)

    def _prepare(self, inputs: Iterable[Any]) -> Iterator[tuple[Row, Example | None]]:
        settings = self._config.predict
        typed = {"question": settings.question, "program": settings.program}
        for position, item in enumerate(inputs):
            if isinstance(item, str | os.PathLike) and os.fspath(item).lower().endswith(questions.SUFFIXES):
                yield from self._from_file(os.fspath(item))
                continue
            given = typed | dict(item) if isinstance(item, Mapping) else typed | {"image": item}
            if not sees_images(self._config):
                # Such a model's plain input is its question.
                is_question = isinstance(item, str) and not (settings.question or os.path.exists(item))
                about, ids = self._read_text(item if is_question else given["question"], given["program"])
                yield {"input": item if isinstance(item, str) else position} | about, ids
                continue
            about, ids = self._read_text(given["question"], given["program"])
            for name, image in image_inputs.expand([given.get("image")]):
                row = {"input": name if isinstance(name, str) else position} | about
                try:
                    yield row, ids | {"image": self._see(image)}
                except images.ImageError as error:
                    yield row | {"error": str(error)}, None

    def _see(self, item: Any) -> np.ndarray:
        image, extractor = image_inputs.open_image(item), self._sets.extractor
        if self._view.from_pixels:
            return stores.resize(image, self._view.shape[:2])
        self._view.check(extractor.shape, "The network under `features`")
        return extractor([stores.resize(image, extractor.size)])[0]

    def _read_text(self, question: str | None, program: str | None) -> tuple[Row, Example]:
        if program and self._config.model.kind not in ("engine", "joint"):
            raise InputError("Only an engine runs programs. Ask with --question.")
        if program:
            return {}, {"program": self._program_ids(programs.read_program(program))}
        if not question:
            raise InputError('There is no question. Ask one with --question "How many cubes are there?".')
        if self._takes_programs:
            (written,) = self._generator().predict({"question": question})
            about: Row = {key: written[key] for key in ("question", "unknown_words") if key in written}
            return about, {"program": self._program_ids(programs.read_program(written["program"]))}
        words = split_typed(question, self._vocabularies.words)
        row: Row = {"question": question}
        if unknown := self._vocabularies.words.missing_from(words):
            logger.warning("The model does not know these words, and reads each as <UNK>: %s", ", ".join(unknown))
            row["unknown_words"] = unknown
        return row, {"question": _padded(words, self._vocabularies.words)}

    def _generator(self) -> "jtrain.Run":
        if not self._config.predict.generator:
            raise InputError(
                "This engine was trained on true programs, and has no generator to read questions with. Name a "
                'generator\'s run with --generator RUN, or give a program, as in --program "count scene".'
            )
        if "_generator_run" not in vars(self):
            self._generator_run = jtrain.load(self._config.predict.generator)
        if (
            self._generator_run.config.recipe != self._config.recipe
            or self._generator_run.config.model.kind != "generator"
        ):
            raise InputError(f"--generator names {self._config.predict.generator}, which is not a generator's run.")
        return self._generator_run

    def _program_ids(self, tokens: list[str]) -> np.ndarray:
        functions = self._vocabularies.functions
        for token in functions.missing_from(set(tokens) - set(programs.RESERVED_TOKENS)):
            raise InputError(f"The engine has no function {token}. The nearest is {nearest(token, functions.tokens)}.")
        return _padded(tokens, functions)

    def _from_file(self, file: str) -> Iterator[tuple[Row, Example]]:
        asked, store, settings = self._sets.read_file(file), None, self._config.predict
        if sees_images(self._config):
            if not (address := settings.images or usual_address(file)):
                raise InputError(f"Where are the images of {file}? Name their folder or features' file with --images.")
            store = self._sets.open_images(asked, address, self._view.from_pixels)
            self._view.check(store.shape, address)
        borrows = self._takes_programs and (settings.generator or "functions" not in asked.tokens)
        written = self._generator().stream([file]) if borrows else None
        needs = ["functions" if self._takes_programs and not borrows else "words"]
        source = QuestionSource(asked, store, self._vocabularies, needs, 1)
        report_unknown(asked, self._vocabularies, [] if borrows else needs)
        for index in range(len(asked)):
            row, example = (
                {"input": index, "question": " ".join(asked.tokens["words"].row(index))},
                source.example(index, None),
            )
            if written:
                del example["question"]
                example["program"] = self._program_ids(programs.read_program(next(written)["program"]))
            yield row, example


def _padded(tokens: list[str], vocabulary: Vocabulary) -> np.ndarray:
    if not 0 < len(tokens) <= programs.MOST_TOKENS:
        raise InputError(f"A question or program must have from 1 to {programs.MOST_TOKENS} words.")
    reserved = programs.RESERVED_TOKENS
    ids = [START, *(reserved.index(x) if x in reserved else vocabulary.encode([x])[0] for x in tokens), END]
    return np.pad(np.array(ids, np.int32), (0, round_up_coarsely(len(ids), _FEWEST_TOKENS) - len(ids)))


def _holds_predictions(file: str) -> bool:
    with questions.open_hdf5(file) as opened:
        return set(opened) <= {"scores", "probs", "predicted_programs"}


def _write_predictions(results: list[Example], file: str) -> None:
    with h5py.File(content := io.BytesIO(), "w") as opened:
        if "scores" in results[0]:
            opened["scores"] = scores = np.stack([result["scores"] for result in results])
            opened["probs"] = scipy.special.softmax(scores, axis=1)
        if "program" in results[0]:
            width = max(len(result["program"]) for result in results)
            rows = [np.pad(result["program"], (0, width - len(result["program"]))) for result in results]
            opened["predicted_programs"] = np.array(rows, np.int64)
    write_whole(epath.Path(os.path.expanduser(file)), content.getvalue())
    logger.info("Wrote %d predictions to %s.", len(results), file)
