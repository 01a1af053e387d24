"""`Dataset`: the rows that a recipe has read from one path. `jtrain.data.splits` makes splits from them."""

import abc
from collections.abc import Iterable, Sequence
from typing import ClassVar

import numpy as np
from jaxtyping import Int, Integer, UInt64

from jtrain.data import cache
from jtrain.data.bad_rows import BadRow

Rows = Int[np.ndarray, " rows"]
"""Indices into a data set, in ascending order."""

Digests = UInt64[np.ndarray, " rows"]
"""A checksum of each row's content."""

GroupKeys = Integer[np.ndarray, " rows"]
"""A number for each row. Rows with the same number are held out together."""

DEMO = "built-in demo data"
"""The `origin` of a recipe's demo data."""


class Dataset(abc.ABC):
    """Numbered rows, each an input with its labels. It must pickle, since worker processes may read it.

    Example:
        >>> class Words(jtrain.data.Dataset):
        ...     def __init__(self, path):
        ...         self.origin = path
        ...         self.words = jtrain.data.read_lines(path)
        ...     def __len__(self):
        ...         return len(self.words)
        ...     def place(self, row):
        ...         return f"{self.origin}:{row + 1}"
        ...     def input_digests(self, rows):
        ...         return jtrain.data.digests(self.words[row] for row in rows)
        ...     def label_digest(self, rows):
        ...         return 0  # There are no labels.
        >>> Words("table.csv").place(1)
        'table.csv:2'
    """

    noun: ClassVar[str] = "examples"
    """What messages call the rows."""
    hint_if_empty: ClassVar[str] = ""
    """A hint that is appended to the error when no row can be used."""
    min_held_out: ClassVar[int] = 1
    max_held_out: ClassVar[int | None] = None
    """Bounds on the number of groups that are held out for validation, whatever `data.valid_share` is."""

    origin: str
    """The path that it was read from, or `DEMO`."""
    bad_rows: Sequence[BadRow] = ()

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def place(self, row: int) -> str:
        """Tell a user where to find a row, as in `train.txt:12`."""

    @abc.abstractmethod
    def input_digests(self, rows: Rows) -> Digests:
        """Identify each row's input by its content. Copies get the same digest, wherever their files are."""

    @abc.abstractmethod
    def label_digest(self, rows: Rows) -> int:
        """Digest the labels of these rows, and whatever else training reads besides their inputs."""

    def group_keys(self, rows: Rows) -> GroupKeys:
        """Say what must stay together: rows with the same key are held out together, the lowest keys first.

        By default a group is an input and its copies. Keys must not depend on the seed.
        """
        return self.input_digests(rows)

    def subjects(self, rows: Rows) -> Sequence[str]:
        """Return each row's subject, such as `patient 12`, which two splits should not share. "" means unknown."""
        return ()


def digests(contents: Iterable[bytes | str | np.ndarray]) -> Digests:
    """Return the 64-bit digest of each item.

    Example:
        >>> len(set(jtrain.data.digests(["a", "b", "a"])))
        2
    """
    return np.fromiter(map(cache.digest, contents), np.uint64)
