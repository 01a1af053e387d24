"""Setting part of the training data aside for validation."""

import numpy as np
from jaxtyping import Bool, Int


def is_held_out(
    keys: Int[np.ndarray, " n"], share: float, least: int = 1, most: int | None = None
) -> Bool[np.ndarray, " n"]:
    """Mark the examples with the lowest `share` of the distinct keys: from `least` to `most` keys', but never all."""
    distinct = np.unique(keys)
    count = max(round(share * len(distinct)), least) if share else 0
    return keys < distinct[min(count, most or count, len(distinct) - 1)]
