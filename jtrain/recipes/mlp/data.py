"""A CSV's rows as inputs and targets."""

import dataclasses
import logging
import os
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from jaxtyping import Float
from ml_collections import ConfigDict

from jtrain.core.config import check_rules, flatten
from jtrain.core.defaults import FRACTION, one_of, whole_numbers
from jtrain.data.numeric import NumericTable, read_numeric
from jtrain.data.source import Example, Source
from jtrain.data.splits import is_held_out
from jtrain.errors import InputError
from jtrain.recipes.mlp import demo

logger = logging.getLogger(__name__)

DEFAULTS = {"demo": "xor", "header": bool, "target": str, "regression": False, "ignore": [], "valid_share": 0.1}
_RULES = {"data.valid_share": FRACTION, "data.demo": one_of("xor", "fizzbuzz"), "model.hidden": whole_numbers(1)}
_MOST_CLASSES = 100


@dataclasses.dataclass(frozen=True)
class Columns:
    """What the training file's columns mean. `mean` and `scale` standardise the inputs, then a numeric target."""

    inputs: list[str]
    target: str
    classes: list[str]
    """Empty for regression."""
    mean: list[float]
    scale: list[float]

    @property
    def outputs(self) -> int:
        return len(self.classes) or 1

    def standardise(self, values: Float[np.ndarray, "*n columns"]) -> Float[np.ndarray, "*n columns"]:
        count = values.shape[-1]
        return ((values - self.mean[:count]) / self.scale[:count]).astype(np.float32)

    def describe(self, y: Float[np.ndarray, " outputs"]) -> dict[str, Any]:
        if not self.classes:
            return {"value": float(y[0]) * self.scale[-1] + self.mean[-1]}
        return {"class": self.classes[y.argmax()], "outputs": dict(zip(self.classes, y.tolist(), strict=True))}


@dataclasses.dataclass
class Rows(Source):
    x: Float[np.ndarray, "n inputs"]
    y: Float[np.ndarray, "n outputs"]

    def __len__(self) -> int:
        return len(self.x)

    def example(self, index: int, rng: np.random.Generator | None) -> Example:
        return {"x": self.x[index], "y": self.y[index]}

    def fingerprint(self) -> str:
        return f"{len(self)} rows with checksum {zlib.crc32(self.x.tobytes() + self.y.tobytes()):08x}"


def fit_columns(config: ConfigDict) -> dict[str, Any]:
    table = _table(config, "train")
    target = table.name(config.data.target or table.names[-1])
    ignored = [table.name(str(name)) for name in config.data.ignore]
    inputs = [name for name in table.names if name and name not in (target, *ignored)]
    if not inputs:
        raise InputError(f"{table.file} needs a column of inputs besides its target, {target}.")
    values = table.numbers(inputs + [target] * config.data.regression)
    classes = [] if config.data.regression else sorted(set(table.labels(target)))
    if len(classes) > _MOST_CLASSES or len(classes) == len(values) > 10:
        raise InputError(
            f"{table.file}: the target {target} has {len(classes):,} different values, too many for classes. "
            "Name another with --config.data.target, or predict it as a number with --config.data.regression=True."
        )
    if len(classes) == 1:
        raise InputError(f"{table.file}: the target {target} has one value. Name another with --config.data.target.")
    logger.info("The target is column %s: %s.", target, ", ".join(classes) or "a number")
    # Tanh saturates on raw measurements. The built-in bits stay as the original has them.
    mean, scale = (values.mean(0), values.std(0)) if config.data.train else np.zeros((2, values.shape[1]))
    return dataclasses.asdict(Columns(inputs, target, classes, mean.tolist(), np.where(scale > 0, scale, 1).tolist()))


def load(config: ConfigDict, split: str, columns: Columns) -> Rows:
    check_rules(flatten(config), _RULES)
    if not columns.classes and config.checkpoint.metric == "accuracy":
        raise InputError("Regression has no accuracy. Pass --config.checkpoint.metric=loss.")
    table = _table(config, split)
    if not columns.classes:
        values = columns.standardise(table.numbers([*columns.inputs, columns.target]))
        return Rows(values[:, :-1], values[:, -1:])
    labels = np.array(table.labels(columns.target))
    if unknown := sorted(set(labels.tolist()) - set(columns.classes)):
        logger.warning("%s has classes that the model has not, which count as errors: %s", table.file, unknown[:10])
    one_hot = labels[:, None] == np.array(columns.classes)
    return Rows(columns.standardise(table.numbers(columns.inputs)), one_hot.astype(np.float32))


def _table(config: ConfigDict, split: str) -> NumericTable:
    if config.data.train is None and config.data[split] is None:
        return demo.table(config.data.demo, split)
    if config.data.valid is not None:
        return read_numeric(config.data[split], config.data.header)
    table = read_numeric(config.data.train, config.data.header)
    # A fixed draw, so that the seed does not change which rows are set aside. A few rows cannot spare any.
    count = len(table.rows)
    if not (held := is_held_out(np.random.default_rng(0).permutation(count), config.data.valid_share, least=0)).any():
        if split == "valid":
            logger.warning("No row of %s is set aside, so the scores are on the training rows.", table.file)
        return table
    if split == "valid":
        logger.info("data.valid is not set, so %d of the %d rows are set aside for it.", held.sum(), count)
    return table.only(held == (split == "valid"))


def read_inputs(inputs: Iterable[Any], config: ConfigDict, columns: Columns) -> Iterator[tuple[Any, np.ndarray | str]]:
    """Name each row of each input, and give its standardised numbers or else what is wrong with it."""
    for position, item in enumerate(inputs):
        name = os.fspath(item) if isinstance(item, str | os.PathLike) else position
        if isinstance(name, str) and os.path.isfile(name):
            table = read_numeric(name, config.data.header)
            for line, row in zip(table.lines, table.each_row(columns.inputs), strict=True):
                yield f"{name}:{line}", row if isinstance(row, str) else columns.standardise(row)
            continue
        try:
            row = np.atleast_1d(np.array(name.split(",") if isinstance(name, str) else item, float))
        except (TypeError, ValueError):
            row = np.array([])
        is_fizzbuzz = config.data.train is None and config.data.demo == "fizzbuzz"
        if is_fizzbuzz and row.shape == (1,) and row[0] in range(2**demo.BITS):
            row = demo.bits(int(row[0]))
        fits = row.shape == (len(columns.inputs),) and np.isfinite(row).all()
        yield name, columns.standardise(row) if fits else f"is neither a CSV file nor {len(columns.inputs)} numbers"


def sample_input(config: ConfigDict) -> str:
    return config.data.valid or config.data.train or {"xor": "0,1", "fizzbuzz": "15"}[config.data.demo]
