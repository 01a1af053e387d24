"""Predicting and scoring with an evaluator, as a `Run` and an `Ensemble` both do."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jtrain.contract import checks
from jtrain.contract.recipe import Recipe, Row
from jtrain.data.source import Example
from jtrain.errors import InputError
from jtrain.evaluation.evaluator import Evaluator
from jtrain.evaluation.prediction import is_file_content
from jtrain.evaluation.scored_sets import Scored
from jtrain.runtime import hosts, memory
from jtrain.storage.outputs import writing_rows
from jtrain.storage.run_folder import PathLike
from jtrain.storage.weights import Variables


def as_many(inputs: Any) -> Iterable[Any]:
    is_one = isinstance(inputs, str | np.ndarray | Mapping | os.PathLike) or is_file_content(inputs)
    return inputs if isinstance(inputs, Iterable) and not is_one else [inputs]


def stream_rows(recipe: Recipe, evaluator: Evaluator, variables: Variables, inputs: Iterable[Any]) -> Iterator[Row]:
    count = 0

    def infer(examples: Sequence[Example], lengths: Sequence[int] = ()) -> list[Example]:
        nonlocal count
        first = count
        count += len(examples)
        return evaluator.infer(variables, examples, lengths, first)

    with checks.reporting_user_errors(type(recipe)), memory.explaining("predicting"):
        yield from recipe.predict(inputs, infer)


def check_split(split: str) -> None:
    if split not in ("valid", "test"):
        raise InputError(f"split is {split!r}, but must be valid or test.")


def score_sets(
    scored: Scored, evaluator: Evaluator, variables: Variables, predictions: PathLike | None
) -> dict[str, float]:
    """Return the metrics, and write each example's result to `predictions` and any files that the config asks for."""
    with contextlib.ExitStack() as stack:
        write_rows = stack.enter_context(writing_rows(predictions)) if predictions and hosts.is_first() else None
        evaluation = evaluator.evaluate(variables, scored.sources, scored.overlaps, write_rows=write_rows)
    for source, outputs in evaluation.sets.values():
        hosts.on_first(functools.partial(scored.recipe.write_results, source, outputs))
    return evaluation.metrics
