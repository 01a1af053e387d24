"""Layouts for a user's sentences."""

import dataclasses
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from jtrain.core.inference import infer_in_order
from jtrain.core.recipe import Infer
from jtrain.data import text
from jtrain.data.images import encode_png
from jtrain.data.source import Example
from jtrain.errors import InputError
from jtrain.recipes.layout import figures
from jtrain.recipes.layout.data import sentence_example
from jtrain.recipes.layout.grid import FIRST_CLASS
from jtrain.recipes.layout.scenes import Layout
from jtrain.recipes.layout.sentences import Reader, Sentence, sentence_fault
from jtrain.runs.outputs import Outputs, file_stem

logger = logging.getLogger(__name__)

Row = dict[str, Any]

_ATTENDED_WORDS = 3
_LONGEST_QUOTE = 80


def read_layout(output: Example) -> Layout:
    is_object = np.logical_and.accumulate(output["rows"][:, 0] >= FIRST_CLASS)
    return Layout(output["rows"][:, 0], output["boxes"]).select(is_object)


def list_objects(layout: Layout, categories: Sequence[str]) -> list[Row]:
    boxes = layout.boxes.astype(float).round(4).tolist()
    return [{"class": name, "box": box} for name, box in zip(layout.names(categories), boxes, strict=True)]


def describe(output: Example, sentence: Sentence, categories: Sequence[str]) -> Row:
    objects = list_objects(read_layout(output), categories)
    for step, entry in enumerate(objects):
        entry["confidence"] = round(float(output["confidence"][step]), 4)
        entry["words"] = _most_attended(output["what_attention"][step], sentence)
    return {"objects": objects, "truncated": len(objects) == len(output["rows"])}


@dataclasses.dataclass
class Predictor:
    reader: Reader
    categories: Sequence[str]
    outputs: Outputs | None

    def __call__(self, inputs: Iterable[Any], infer: Infer) -> Iterator[Row]:
        for (written, sentence), output in infer_in_order(map(self._prepare, _expand(inputs)), infer):
            if sentence and not isinstance(output, str):
                yield self._row(written, sentence, output)
            else:
                yield {"input": written[:_LONGEST_QUOTE] + "…" * (len(written) > _LONGEST_QUOTE), "error": output}

    def _prepare(self, written: str) -> tuple[tuple[str, Sentence | None], Example | str]:
        if fault := sentence_fault(written):
            return (written, None), f"is a sentence that {fault}"
        if (sentence := self.reader(text.normalise(written))).is_blank:
            return (written, None), "has no word that the model knows"
        return (written, sentence), sentence_example(sentence.ids, self.reader.most)

    def _row(self, written: str, sentence: Sentence, output: Example) -> Row:
        if sentence.is_cut:
            logger.warning(
                'Only the first %d tokens of "%s…" were read (data.max_tokens).', self.reader.most, written[:40]
            )
        row = {"input": written} | describe(output, sentence, self.categories)
        row |= {"unknown_words": sentence.unknown, "sentence_cut": sentence.is_cut}
        if self.outputs:
            name = file_stem(written, written.encode() + output["rows"].tobytes())
            row["figure"] = self.outputs.write(f"{name}.png", self._draw(written, sentence, output))
        return row

    def _draw(self, written: str, sentence: Sentence, output: Example) -> bytes:
        layout = read_layout(output)
        names, titles = [*layout.names(self.categories), "end"][: len(output["rows"])], []
        for step, name in enumerate(names):
            parts = ("what", "where") if step < len(layout.classes) else ("what",)
            words = [f"{x}: {', '.join(_most_attended(output[f'{x}_attention'][step], sentence))}" for x in parts]
            titles.append([f"{step + 1}. {name}", *words])
        return encode_png(figures.draw_steps(" ".join(written.split()), layout, self.categories, titles))


def _most_attended(weights: Float[np.ndarray, " s"], sentence: Sentence) -> list[str]:
    order = np.argsort(-weights[: len(sentence.tokens)], kind="stable")
    return [sentence.tokens[position] for position in order[:_ATTENDED_WORDS]]


def _expand(inputs: Iterable[Any]) -> Iterator[str]:
    for item in inputs:
        if isinstance(item, os.PathLike) or (isinstance(item, str) and item.lower().endswith(".txt")):
            if not (lines := [*filter(None, map(str.strip, text.read_lines(os.fspath(item))))]):
                raise InputError(f"{os.fspath(item)} holds no sentences.")
            yield from lines
        elif isinstance(item, str):
            yield item
        else:
            raise InputError("An input must be a sentence, or a .txt file with one on each line.")
