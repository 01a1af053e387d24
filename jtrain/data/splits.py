"""Setting part of the training data aside for validation."""

import numpy as np
from jaxtyping import Bool, Int


def is_held_out(keys: Int[np.ndarray, " n"], share: float) -> Bool[np.ndarray, " n"]:
    """Mark the examples with the lowest `share` of the distinct keys: at least one key's, but never all."""
    distinct = np.unique(keys)
    return keys < distinct[min(max(round(share * len(distinct)), 1), len(distinct) - 1)]
