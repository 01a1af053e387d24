"""Answers to a user's questions: about single images, or a whole file of them."""

import functools
import io
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, cast

import h5py
import numpy as np
import scipy.special
from etils import epath
from ml_collections import ConfigDict
from PIL import Image

import jtrain
from jtrain.core.inference import infer_in_order
from jtrain.core.recipe import Infer
from jtrain.data import image_inputs, images
from jtrain.data.handles import open_hdf5
from jtrain.data.source import Example
from jtrain.errors import InputError, nearest
from jtrain.recipes.clevr import letters, programs, questions, stores
from jtrain.recipes.clevr.data import QuestionSource, report_unknown
from jtrain.recipes.clevr.defaults import draws_masks, has_generator, reads_letters, sees_images
from jtrain.recipes.clevr.mask_files import MaskWriter
from jtrain.recipes.clevr.metrics import Row, describe
from jtrain.recipes.clevr.model import Vocabularies
from jtrain.recipes.clevr.sets import QuestionSets, usual_address
from jtrain.recipes.clevr.tokens import padded, split_typed
from jtrain.runs.folder import RunFolder, write_whole
from jtrain.runs.outputs import Outputs

logger = logging.getLogger(__name__)


class _Job(NamedTuple):
    row: Row
    example: Example | str
    photo: Callable[[], Image.Image | None] = lambda: None


class Predictor:
    def __init__(
        self, config: ConfigDict, vocabularies: Vocabularies, sets: QuestionSets, view: stores.View, infer: Infer
    ) -> None:
        self._config, self._vocabularies, self._sets, self._view, self._infer = config, vocabularies, sets, view, infer
        self._takes_programs = config.model.architecture == "engine" and not has_generator(config)

    def __call__(self, inputs: Iterable[Any], run: RunFolder | None) -> Iterator[Row]:
        settings, kept, write_masks = self._config.predict, list[Example](), None
        if draws_masks(self._config):
            if settings.submission:
                raise InputError("--submission holds answers and programs, and this model draws masks. Use --output.")
            folder = Outputs(settings.output, run)
            write_masks = MaskWriter(folder, settings.modules, self._vocabularies.functions, self._infer)
        elif settings.modules or settings.output:
            raise InputError(
                "--modules and --output are for masks, which only a model of referring expressions draws. "
                "For a file of answers, use --submission."
            )
        elif (file := settings.submission) and os.path.exists(file) and not _holds_predictions(file):
            raise InputError(f"{file} exists, and holds something other than predictions. Name another --submission.")
        for job, result in infer_in_order(((job, job.example) for job in self._prepare(inputs)), self._infer):
            if isinstance(result, str):
                yield job.row | {"error": result}
                continue
            row = job.row | describe(result, self._vocabularies)
            kept += [result] if settings.submission else []
            yield row | write_masks(row, cast(Example, job.example), result, job.photo()) if write_masks else row
        if kept:
            _write_predictions(kept, settings.submission)

    def _prepare(self, inputs: Iterable[Any]) -> Iterator[_Job]:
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
                about, ids = self.read_text(item if is_question else given["question"], given["program"])
                yield _Job({"input": item if isinstance(item, str) else position} | about, ids)
                continue
            about, ids = self.read_text(given["question"], given["program"])
            for name, image in image_inputs.expand([given.get("image")]):
                row = {"input": name if isinstance(name, str) else position} | about
                try:
                    example = ids | {"image": self._see(image)} | self._letters_of(name, given.get("tokens"))
                    yield _Job(row, example, functools.partial(image_inputs.open_image, image))
                except images.ImageError as error:
                    yield _Job(row, str(error))

    @functools.cached_property
    def _letters(self) -> letters.Letters:
        if not self._config.predict.tokens:
            raise InputError("This model needs each image's OCR tokens. Name their JSON file with --tokens.")
        return letters.read_letters(self._config.predict.tokens)

    def _letters_of(self, name: str | int, given: Any) -> Example:
        if not reads_letters(self._config):
            return {}
        if given is not None:
            return letters.Letters.of([given], "The input's tokens").example(0)
        count = len(self._letters.ids)
        if (image := 0 if count == 1 else stores.number_in(str(name))) is None or image >= count:
            raise InputError(
                f"--tokens has the tokens of {count:,} images, so the name {name} must end in the index of one."
            )
        return self._letters.example(image)

    def _see(self, item: Any) -> np.ndarray:
        image, extractor = image_inputs.open_image(item), self._sets.extractor
        if self._view.from_pixels:
            return stores.resize(image, self._view.shape[:2])
        self._view.check(extractor.shape, "The network under `features`")
        return extractor([stores.resize(image, extractor.size)])[0]

    def read_text(self, question: str | None, program: str | None) -> tuple[Row, Example]:
        if program and self._config.model.architecture not in ("engine", "joint"):
            raise InputError("Only an engine runs programs. Ask with --question.")
        if program:
            return {}, {"program": self.program_ids(programs.read_program(program))}
        if not (question and (words := split_typed(question, self._vocabularies.words))):
            raise InputError('There is no question. Ask one with --question "How many cubes are there?".')
        if self._takes_programs:
            (written,) = self.generator().predict({"question": question})
            about: Row = {key: written[key] for key in ("question", "unknown_words") if key in written}
            return about, {"program": self.program_ids(programs.read_program(written["program"]))}
        row: Row = {"question": question}
        if unknown := self._vocabularies.words.missing_from(words):
            logger.warning("The model does not know these words, and reads each as <UNK>: %s", ", ".join(unknown))
            row["unknown_words"] = unknown
        return row, {"question": padded(words, self._vocabularies.words)}

    def generator(self) -> "jtrain.Run":
        if not self._config.predict.generator:
            raise InputError(
                "This engine was trained on true programs, and has no generator to read questions with. Name a "
                'generator\'s run with --generator RUN, or give a program, as in --program "count scene".'
            )
        if "_generator_run" not in vars(self):
            self._generator_run = jtrain.load(self._config.predict.generator)
        if (
            self._generator_run.config.recipe != self._config.recipe
            or self._generator_run.config.model.architecture != "generator"
        ):
            raise InputError(f"--generator names {self._config.predict.generator}, which is not a generator's run.")
        return self._generator_run

    def program_ids(self, tokens: list[str]) -> np.ndarray:
        functions = self._vocabularies.functions
        for token in functions.missing_from(set(tokens) - set(programs.RESERVED_TOKENS)):
            raise InputError(f"The engine has no function {token}. The nearest is {nearest(token, functions.tokens)}.")
        return padded(tokens, functions)

    def _from_file(self, file: str) -> Iterator[_Job]:
        asked, store, settings = self._sets.read_file(file), None, self._config.predict
        if sees_images(self._config):
            if not (address := settings.images or usual_address(file)):
                raise InputError(f"Where are the images of {file}? Name their folder or features' file with --images.")
            store = self._sets.open_images(asked, address, self._view.from_pixels)
            self._view.check(store.shape, address)
        borrows = self._takes_programs and (settings.generator or "functions" not in asked.tokens)
        written = self.generator().stream([file]) if borrows else None
        needs = ["functions" if self._takes_programs and not borrows else "words"]
        found = self._letters if reads_letters(self._config) else None
        if found:
            found.check(asked.images.max(), settings.tokens)
        source = QuestionSource(asked, store, self._vocabularies, needs, 1, None, found)
        report_unknown(asked, self._vocabularies, [] if borrows else needs)
        for index in range(len(asked)):
            row, example = (
                {"input": index, "question": " ".join(asked.tokens["words"].row(index))},
                source.example(index, None),
            )
            if written:
                del example["question"]
                example["program"] = self.program_ids(programs.read_program(next(written)["program"]))
            yield _Job(
                row, example, functools.partial(store.photo, int(asked.images[index])) if store else lambda: None
            )


def _holds_predictions(file: str) -> bool:
    with open_hdf5(file) as opened:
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
