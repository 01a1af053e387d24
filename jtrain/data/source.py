"""What the core needs from a data set."""

import abc

import numpy as np
from jaxtyping import Int

Example = dict[str, np.ndarray]


class Source(abc.ABC):
    """Examples by index. It must pickle, since worker processes may read it."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def example(self, index: int, rng: np.random.Generator | None) -> Example:
        """Return one example, padded to its bucket's shapes.

        `rng` is given in training, where it must be the only source of randomness, and is None in evaluation.
        """

    def buckets(self) -> Int[np.ndarray, " n"]:
        """Number each example's bucket. A batch never mixes buckets, and each bucket is compiled once."""
        return np.zeros(len(self), int)

    def fingerprint(self) -> str:
        """Return a short text that changes when the data does. A run refuses to resume on another."""
        return f"{len(self)} examples"
