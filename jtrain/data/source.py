"""What the training loop needs from a recipe's data."""

import abc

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
