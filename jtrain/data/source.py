"""What the training loop needs from a recipe's data."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

Example = dict[str, np.ndarray]
"""One example's arrays by name, without a batch axis."""


class Source(abc.ABC):
    """Examples by index. It must pickle, since worker processes may read it.

    Example:
        class Squares(jtrain.Source):
            def __len__(self):
                return 100

            def example(self, index, rng):
                return {"x": np.float32(index), "y": np.float32(index**2)}
    """

    @staticmethod
    def of(
        dataset: Any,
        transform: Callable[[Any, np.random.Generator | None], Mapping[str, Any]] | None = None,
        *,
        buckets: Sequence[int] | Int[np.ndarray, " n"] | None = None,
    ) -> "Source":
        """Make a source of anything with a length and an index, such as a Grain, TFDS or Hugging Face data set.

        Args:
            dataset: Its items must be dicts of numbers, arrays or images, unless `transform` makes them so.
            transform: Takes an item and the `rng` of `example`, and returns the example.
            buckets: Each example's bucket number, if their shapes differ.

        Example:
            jtrain.Source.of(dataset, lambda row, rng: {"x": np.float32(row["image"]) / 255, "y": row["label"]})
        """
        from jtrain.data.adapter import DatasetAdapter

        return DatasetAdapter(dataset, transform, buckets)

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def example(self, index: int, rng: np.random.Generator | None) -> Example:
        """Return one example, padded to its bucket's shapes.

        In training, `rng` must be the only source of randomness: that makes resuming exact. In evaluation it is None.
        """

    def buckets(self) -> Int[np.ndarray, " n"]:
        """Return each example's bucket number. A batch never mixes buckets, and each bucket is compiled once."""
        return np.zeros(len(self), int)

    def fingerprint(self) -> str:
        """Return a short text that changes when the data does. A run refuses to resume if it has changed."""
        return f"{len(self)} examples"
