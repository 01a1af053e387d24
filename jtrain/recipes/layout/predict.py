"""Predicts layouts for a user's sentences, and describes a decoded layout as a JSON row."""

import logging
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jtrain.contract.recipe import Infer, Row
from jtrain.data.formats import text
from jtrain.data.formats.images import encode_png
from jtrain.data.source import Example
from jtrain.errors import BadInputError, InputError
from jtrain.evaluation.prediction import Request, predict_in_order
from jtrain.recipes.layout import figures
from jtrain.recipes.layout.data.dataset import Layout
from jtrain.recipes.layout.data.source import text_example
from jtrain.recipes.layout.data.tokenization import Tokenizer, check_sentence
from jtrain.reporting.pictures import Gallery, Picture, draw_contact_sheet
from jtrain.storage.outputs import OutputFolder, file_stem
from jtrain.system_text import as_utf8

logger = logging.getLogger(__name__)

_ATTENDED_WORDS = 3
_MAX_QUOTE_LENGTH = 80


def predict_layouts(
    inputs: Iterable[Any], infer: Infer, tokenizer: Tokenizer, categories: list[str], folder: OutputFolder | None
) -> Iterator[Row]:
    """Yield a row for each sentence, or each line of a .txt file. With a `folder`, also draw the steps into it."""

    def prepare(_: Row, sentence: str) -> Request:
        tokenized = tokenizer(text.normalise(check_sentence(sentence, "is a sentence that")))
        if tokenized.is_all_unknown:
            raise BadInputError("has no word that the model knows")
        if tokenized.is_truncated:
            message = 'Only the first %d tokens of "%s…" were read (data.max_tokens).'
            logger.warning(message, tokenizer.max_tokens, sentence[:40])

        def describe(output: Example) -> Row:
            row = {"input": sentence} | describe_layout(output, tokenized.tokens, categories)
            row |= {"unknown_words": tokenized.unknown_words, "sentence_cut": tokenized.is_truncated}
            if folder:
                name = file_stem(sentence, as_utf8(sentence) + output["rows"].tobytes())
                row["figure"] = folder.write(f"{name}.png", _draw_steps(sentence, output, tokenized.tokens, categories))
            return row

        return Request(text_example(tokenized.ids, tokenizer.max_tokens), describe)

    # Only a row with an error keeps this shortened name.
    named = ((x if len(x) <= _MAX_QUOTE_LENGTH else x[:_MAX_QUOTE_LENGTH] + "…", x) for x in _read_sentences(inputs))
    return predict_in_order(named, prepare, infer, in_threads=folder is not None)


def list_objects(layout: Layout, categories: list[str]) -> list[Row]:
    """Return each object's class name and box, as JSON values."""
    boxes = layout.boxes.astype(float).round(4).tolist()
    return [{"class": name, "box": box} for name, box in zip(layout.names(categories), boxes, strict=True)]


def describe_layout(output: Example, tokens: list[str], categories: list[str]) -> Row:
    """Return the fields `objects` and `truncated` for the model's output on one sentence."""
    objects = list_objects(Layout.from_steps(output), categories)
    for step, entry in enumerate(objects):
        entry["confidence"] = round(float(output["confidence"][step]), 4)
        entry["words"] = _most_attended(output, "what", step, tokens)
    return {"objects": objects, "truncated": len(objects) == len(output["rows"])}


def _draw_steps(sentence: str, output: Example, tokens: list[str], categories: list[str]) -> bytes:
    """Draw a frame for each step, with the objects so far and the words that each decoder attended to."""
    layout = Layout.from_steps(output)
    frames = []
    for step, name in enumerate([*layout.names(categories), "end"][: len(output["rows"])]):
        captions = {"step": f"{step + 1}. {name}"}
        decoders = ("what", "where") if step < len(layout.classes) else ("what",)
        for decoder in decoders:
            captions[decoder] = f"{decoder}: {', '.join(_most_attended(output, decoder, step, tokens))}"
        frames.append(Picture(figures.draw_layout(layout.select(slice(step + 1)), categories), captions))
    return encode_png(draw_contact_sheet([Gallery(sentence, frames)]))


def _most_attended(output: Example, decoder: str, step: int, tokens: list[str]) -> list[str]:
    order = np.argsort(-output[f"{decoder}_attention"][step, : len(tokens)], kind="stable")
    return [tokens[position] for position in order[:_ATTENDED_WORDS]]


def _read_sentences(inputs: Iterable[Any]) -> Iterator[str]:
    for item in inputs:
        if not isinstance(item, str | os.PathLike):
            raise InputError("An input must be a sentence, or a .txt file with one on each line.")
        if isinstance(item, str) and not item.lower().endswith(".txt"):
            yield item
        elif lines := [*filter(None, map(str.strip, text.read_lines(os.fspath(item))))]:
            yield from lines
        else:
            raise InputError(f"{os.fspath(item)} holds no sentences.")
