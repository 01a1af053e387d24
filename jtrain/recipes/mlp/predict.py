"""Predictions for a user's rows: CSV files, numbers separated by commas, or sequences of numbers."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from jaxtyping import Float

from jtrain import BadInputError, Example, Infer, Request, Row, predict_in_order
from jtrain.data import read_numeric
from jtrain.recipes.mlp.config import MlpDataConfig
from jtrain.recipes.mlp.data.demo import BITS, to_bits
from jtrain.recipes.mlp.data.preprocess import Columns

_CHUNK_SIZE = 4096


def predict_rows(inputs: Iterable[Any], infer: Infer, config: MlpDataConfig, columns: Columns) -> Iterator[Row]:
    """Yield a row for each input, or for each line of an input that is a file."""

    def expand() -> Iterator[tuple[str | int, Callable[[], Float[np.ndarray, " inputs"]]]]:
        """Yield each row's name, and a function that returns its numbers or raises `BadInputError`."""
        for position, item in enumerate(inputs):
            if not isinstance(item, str | os.PathLike):
                yield position, functools.partial(parse, item)
            elif os.path.isfile(name := os.fspath(item)):
                table = read_numeric(name, config.header)
                found = table.find_columns(columns.inputs)
                yield from ((f"{name}:{x}", functools.partial(table.numbers, cells, found)) for x, cells in table.rows)
            else:
                yield name, functools.partial(parse, name.split(","))

    def parse(item: Any) -> Float[np.ndarray, " inputs"]:
        try:
            values = np.array(item, float, ndmin=1)
        except (TypeError, ValueError):
            values = np.array([])
        if not config.train and config.demo == "fizzbuzz" and values.shape == (1,) and values[0] in range(2**BITS):
            values = np.array(to_bits(int(values[0])))
        if values.shape != (len(columns.inputs),) or not np.isfinite(values).all():
            raise BadInputError(f"is neither a CSV file nor {len(columns.inputs)} numbers")
        return values

    def describe(output: Example) -> Row:
        y = output["y"]
        if not columns.classes:
            return {"value": float(y[0]) * columns.scale[-1] + columns.mean[-1]}
        return {"class": columns.classes[y.argmax()], "outputs": dict(zip(columns.classes, y.tolist(), strict=True))}

    def prepare(_: Row, read: Callable[[], Float[np.ndarray, " inputs"]]) -> Request:
        return Request({"x": columns.standardise(read())}, describe)

    return predict_in_order(expand(), prepare, infer, _CHUNK_SIZE)
