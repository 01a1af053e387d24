"""The rules of runs that began in formats 1 and 2. CHANGELOG.md lists how they differ."""

import copy
import dataclasses
import importlib
import logging
import re
import types
import zlib
from typing import Any

import numpy as np

from jtrain.data.bad_rows import BadRow
from jtrain.data.dataset import Dataset, GroupKeys, Rows
from jtrain.data.image_dataset import ImageDataset
from jtrain.data.rules import Rules
from jtrain.data.source import Source
from jtrain.data.splits import Split, is_split_fingerprint
from jtrain.errors import list_some
from jtrain.migration.pixels import EarlierImageRules

logger = logging.getLogger(__name__)

_CHUNK = 32


class _KnownByLength(Source):
    def fingerprint(self) -> str:
        return f"{len(self)} examples"


class EarlierRules(Rules):
    """`holdout` is the format whose choice of held-out rows applies, and `reading` the one that the run began in."""

    def __init__(self, holdout: int = 3, reading: int = 3) -> None:
        self.holdout = holdout
        self.reading = reading
        if reading < 3:
            self.images = EarlierImageRules()
            self.completes_suffixes = False
            self.is_strict = False

    def bad_rows(self, dataset: Dataset) -> list[BadRow]:
        unchecked: list[str] = []
        if self.holdout < 2:  # Leaving these rows out would change which others are held out.
            unchecked += _from_recipe(dataset, "BAD_SINCE_2", ())
        if self.reading < 3:
            unchecked += _from_recipe(dataset, "BAD_SINCE_3", ())
        kept = {bad for bad in dataset.bad_rows if any(cause in bad.cause for cause in unchecked)}
        if kept:
            listing = list_some(map(str, sorted(kept)), separator="\n  ")
            logger.warning("A new run would refuse these rows:\n  %s", listing)
        return [bad for bad in dataset.bad_rows if bad not in kept]

    def group_keys(self, dataset: Dataset, rows: Rows) -> GroupKeys:
        group_keys = _from_recipe(dataset, f"group_keys_v{self.holdout}")
        return group_keys(dataset, rows) if group_keys else dataset.group_keys(rows)

    def fallback_validation(self, train: Split) -> Split | None:
        if self.reading < 3 and _from_recipe(train.dataset, "SCORED_TRAINING_ROWS"):
            logger.warning("No row is held out, so the scores are on the training rows.")
            return dataclasses.replace(train, name="valid")
        return None

    def matches_fingerprint(self, source: Source, stored: str) -> bool:
        fingerprint = source.fingerprint()
        if fingerprint == stored or is_split_fingerprint(stored) or self.reading >= 3:
            return fingerprint == stored
        fingerprint_v1 = _from_recipe(source, "fingerprint_v1")
        if fingerprint_v1:
            return fingerprint_v1(source) == stored
        # An override may build on the default fingerprint, so the earlier default goes beneath it.
        earlier = copy.copy(source)
        earlier.__class__ = types.new_class("Earlier", (type(source), _KnownByLength))
        return earlier.fingerprint() == stored

    def hand_down(self, rules: Rules) -> Rules:
        if isinstance(rules, EarlierRules) and rules.holdout < self.holdout:
            return rules
        return EarlierRules(holdout=self.holdout)

    def as_fields(self) -> dict[str, int]:
        return {"holdout_version": self.holdout, "reading_version": self.reading}


def image_crc32s(dataset: ImageDataset, rows: Rows) -> GroupKeys:
    """Return what identified each image in format 1. This reads the images."""
    crc32s: list[int] = []
    for start in range(0, len(rows), _CHUNK):
        crc32s += map(zlib.crc32, dataset.contents(rows[start : start + _CHUNK].tolist()))
    return np.array(crc32s, "<u4")


def _from_recipe(data: Dataset | Source, name: str, default: Any = None) -> Any:
    """Look a name up in the `compat/earlier_runs.py` of the built-in recipe whose data this is."""
    package = re.match(r"jtrain\.recipes\.\w+", type(data).__module__)
    if package is None:
        return default
    return getattr(importlib.import_module(f"{package[0]}.compat.earlier_runs"), name, default)
