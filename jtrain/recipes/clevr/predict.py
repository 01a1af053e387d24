"""Answers a user's questions, about single images or from a file, and writes masks and submissions."""

import io
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, partial
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.special
from PIL import Image

import jtrain
from jtrain.contract.recipe import Infer, Row
from jtrain.data.bad_rows import report_bad_rows
from jtrain.data.formats.images import encode_png
from jtrain.data.source import Example
from jtrain.data.splits import Split
from jtrain.errors import InputError, nearest
from jtrain.evaluation import image_inputs
from jtrain.evaluation.prediction import Request, predict_in_order
from jtrain.recipes.clevr import evaluate, figures, programs
from jtrain.recipes.clevr.data import images, letters, masks, paths, questions
from jtrain.recipes.clevr.data.source import QuestionSource, open_images
from jtrain.recipes.clevr.data.tokens import encode_padded, split_typed_question
from jtrain.storage.output_file import NamedFile
from jtrain.storage.outputs import OutputFolder, file_stem

if TYPE_CHECKING:
    from jtrain.recipes.clevr.recipe import ClevrRecipe

logger = logging.getLogger(__name__)

_Prepare = Callable[[Row], Request]
"""Makes one input's request, given its row so far. It raises `BadInputError` for an image that cannot be read."""


class Predictor:
    """Turns each kind of input to `jtrain predict` into examples, and the model's outputs into rows."""

    def __init__(self, recipe: "ClevrRecipe", infer: Infer) -> None:
        self._recipe, self._settings, self._flags = recipe, recipe.settings, recipe.settings.predict
        self._vocabularies, self._infer, self._submitted = recipe.vocabularies, infer, list[Example]()
        self._takes_programs = recipe.settings.columns()[0] == "functions"
        self._folder = OutputFolder(self._flags.output, recipe.folder)

    def predict(self, inputs: Iterable[Any]) -> Iterator[Row]:
        """Yield a row for each image, text or dict in `inputs`, and for each question in a file."""
        flags = self._flags
        file = NamedFile(flags.submission, "--submission") if flags.submission else None
        if self._settings.predicts_masks:
            if file:
                raise InputError("--submission is for answers and programs. This model predicts masks. Use --output.")
        elif flags.modules or flags.output:
            raise InputError(
                "--modules and --output are for masks, which only a model of referring expressions predicts. "
                "For a file of answers, use --submission."
            )
        if file:
            file.check()
        # A submission is gathered in order, and ResNet's features and the modules' masks need the devices.
        in_threads = self._recipe.assets.get("from_pixels", False) and not (file or flags.modules)
        yield from predict_in_order(
            self._expand(inputs), lambda row, prepare: prepare(row), self._infer, in_threads=in_threads
        )
        if file and self._submitted:
            _write_submission(self._submitted, file)

    def _expand(self, inputs: Iterable[Any]) -> Iterator[tuple[str | int, _Prepare]]:
        flags = self._flags
        for position, item in enumerate(inputs):
            path = os.fspath(item) if isinstance(item, str | os.PathLike) else ""
            if paths.is_hdf5(path) or path.lower().endswith((".json", ".json.gz")):
                yield from enumerate(self._read_file(path))
                continue
            given = item if isinstance(item, Mapping) else {"image": item}
            question, program = given.get("question", flags.question), given.get("program", flags.program)
            if not self._settings.uses_images:
                # Such a model's plain input is its question.
                if isinstance(item, str) and not (question or os.path.exists(item)):
                    question = item
                prepare = partial(self._request, *self.encode_text(question, program), lambda: None)
                yield item if isinstance(item, str) else position, prepare
                continue
            fields, example = self.encode_text(question, program)
            for name, image in image_inputs.expand([given.get("image")]):
                prepare = partial(self._image_request, fields, example, image, given.get("tokens"))
                yield name if isinstance(name, str) else position, prepare

    def _read_file(self, file: str) -> Iterator[_Prepare]:
        settings, flags = self._settings, self._flags
        dataset = questions.read_questions(file, settings.data, self._recipe.assets)
        if settings.uses_images:
            dataset.image_path = flags.images or paths.usual_images(file)
            if not dataset.image_path:
                raise InputError(f"Where are the images of {file}? Name their folder or features' file with --images.")
        # No row may be skipped, because a submission's rows must match the file's.
        split = Split("predict", dataset, np.arange(len(dataset)))
        report_bad_rows(dataset.bad_rows, None)
        files, bad_rows = dataset.check_images(split.rows, self._recipe.preprocessor.loader)
        report_bad_rows(bad_rows, None)
        store = open_images(dataset, files, settings, self._recipe.preprocessor) if settings.uses_images else None
        needs_generator = self._takes_programs and (flags.generator or "functions" not in dataset.tokens)
        generated = self.generator.stream([file]) if needs_generator else None
        tokens = self._letters.covering(dataset.images.max(), "--tokens") if settings.uses_letters else None
        columns = ["words"] if generated else settings.columns()[:1]
        source = QuestionSource(split, self._vocabularies, columns, store=store, letters=tokens)
        if not generated:
            source.warn_of_unknown_tokens()
        for row in range(len(source)):
            example = source.example(row, None)
            if generated:
                del example["question"]
                example["program"] = self.encode_program(next(generated)["program"])
            fields = {"question": " ".join(dataset.tokens["words"].row(row))}
            yield partial(self._request, fields, example, partial(source.photo, row))

    def _image_request(self, fields: Row, example: Example, image: Any, tokens: Any, row: Row) -> Request:
        row |= image_inputs.page_field(image) | fields
        open_photo = partial(image_inputs.open_image, image, self._recipe.image_rules)
        photo, preprocessor = open_photo(), self._recipe.preprocessor
        example = example | {"image": np.asarray(preprocessor(images.resize(photo, preprocessor.input_size)[None]))[0]}
        if self._settings.uses_letters:
            example |= self._letters_of(row["input"], tokens)
        return self._request({}, example, open_photo, row)

    def _request(self, fields: Row, example: Example, photo: Callable[[], Image.Image | None], row: Row) -> Request:
        """`photo` opens the image again when a mask is drawn on it, so that a chunk of inputs holds none."""
        row |= fields

        def describe(output: Example) -> Row:
            result = row | evaluate.decode_output(output, self._vocabularies)
            if self._flags.submission:
                self._submitted.append(output)
            if self._settings.predicts_masks:
                result |= self._write_masks(result, images.with_image(example)["image"], output, photo())
            return result

        return Request(example, describe)

    def encode_text(self, question: str | None, program: str | None) -> tuple[Row, Example]:
        """Return the row's fields and the model's input for a program or, without one, for a question."""
        if program:
            if not self._settings.has_engine:
                raise InputError("Only an engine runs programs. Ask with --question.")
            return {}, {"program": self.encode_program(program)}
        if not (question and (words := split_typed_question(question, self._vocabularies.words))):
            raise InputError('There is no question. Ask one with --question "How many cubes are there?".')
        if self._takes_programs:
            (generated,) = self.generator.predict({"question": question})
            fields: Row = {key: generated[key] for key in ("question", "unknown_words") if key in generated}
            return fields, {"program": self.encode_program(generated["program"])}
        fields = {"question": question}
        if unknown := self._vocabularies.words.missing_from(words):
            logger.warning("The model does not know these words, and reads each as <UNK>: %s", ", ".join(unknown))
            fields["unknown_words"] = unknown
        return fields, {"question": encode_padded(words, self._vocabularies.words)}

    def encode_program(self, program: str) -> np.ndarray:
        tokens = programs.split_program(program)
        functions = self._vocabularies.functions
        unknown = functions.missing_from(set(tokens) - set(programs.RESERVED_TOKENS))
        if unknown:
            token = unknown[0]
            raise InputError(f"The engine has no function {token}. The nearest is {nearest(token, functions.tokens)}.")
        return encode_padded(tokens, functions)

    @cached_property
    def generator(self) -> "jtrain.Run":
        """The run that `--generator` names."""
        if not (folder := self._flags.generator):
            raise InputError(
                "This engine was trained on true programs, and has no generator to read questions with. Name a "
                'generator\'s run with --generator RUN, or give a program, as in --program "count scene".'
            )
        run = jtrain.load(folder)
        if run.config.recipe != self._settings.recipe or run.config.model.architecture != "generator":
            raise InputError(f"--generator names {folder}, which is not a generator's run.")
        return run

    @cached_property
    def _letters(self) -> letters.Letters:
        if not self._flags.tokens:
            raise InputError("This model needs each image's OCR tokens. Name their JSON file with --tokens.")
        return letters.read_letters(self._flags.tokens)

    def _letters_of(self, name: str | int, given: Any) -> Example:
        if given is not None:
            return letters.Letters.of([given], "The input's tokens").example(0)
        count = len(self._letters.ids)
        if (image := 0 if count == 1 else images.index_in_name(str(name))) is None or image >= count:
            raise InputError(f"--tokens has the tokens of {count:,} images, so {name} must end in the index of one.")
        return self._letters.example(image)

    def _write_masks(self, row: Row, image: np.ndarray, output: Example, photo: Image.Image | None) -> Row:
        """Write the mask and its overlay, and with `--modules` an overlay for each function."""
        # The digest keeps apart two expressions about one image, and images of one name in two folders.
        identity = image.tobytes() + ascii((row.get("question"), row["program"])).encode()
        stem = file_stem(PurePath(str(row["input"])).stem, identity)

        def write(suffix: str, picture: Image.Image) -> str | None:
            return self._folder.write(f"{stem}{suffix}.png", encode_png(picture))

        def to_mask(output: Example) -> masks.Mask:
            return np.greater(masks.resize(output["margin"], photo.size[::-1]) if photo else output["margin"], 0)

        mask = to_mask(output)
        fields: Row = {"area": float(mask.mean()), "mask": write("-mask", Image.fromarray(mask))}
        fields["overlay"] = write("", figures.overlay_mask(photo, mask))
        if self._flags.modules:
            # A module's output is what its subtree gives when it is run as a whole program.
            trees, fields["modules"] = programs.parse(programs.split_program(row["program"])).subtrees(), []
            ids = [encode_padded(tree.prefix(), self._vocabularies.functions) for tree in trees]
            for step, own in enumerate(self._infer([{"image": image, "program": program} for program in ids])):
                overlay = write(f"-{step:02}", figures.overlay_mask(photo, to_mask(own)))
                fields["modules"].append({"function": trees[step].token, "overlay": overlay})
        return fields


def _write_submission(outputs: list[Example], file: NamedFile) -> None:
    import h5py

    with h5py.File(content := io.BytesIO(), "w") as opened:
        if "scores" in outputs[0]:
            opened["scores"] = scores = np.stack([output["scores"] for output in outputs])
            opened["probs"] = scipy.special.softmax(scores, axis=1)
        if "program" in outputs[0]:
            rows = [output["program"] for output in outputs]
            width = max(map(len, rows))
            opened["predicted_programs"] = np.array([np.pad(row, (0, width - len(row))) for row in rows], np.int64)
    file.write(content.getvalue())
    logger.info("Wrote %d predictions to %s.", len(outputs), file)
