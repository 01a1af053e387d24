"""The two built-in problems."""

import numpy as np
from jaxtyping import Float

from jtrain.data.numeric import NumericTable

BITS = 10
_FIZZBUZZ = ("number", "fizz", "buzz", "fizzbuzz")


def bits(number: int, count: int = BITS) -> Float[np.ndarray, " count"]:
    """Lowest first."""
    return (number >> np.arange(count) & 1).astype(float)


def table(problem: str, split: str) -> NumericTable:
    """xor has only its four rows. fizzbuzz trains on 101 to 1023, and is scored on 1 to 100."""
    if problem == "xor":
        numbers, count, labels = range(4), 2, ["equal", "different", "different", "equal"]
    else:
        numbers, count = range(101, 2**BITS) if split == "train" else range(1, 101), BITS
        labels = [_FIZZBUZZ[(number % 3 == 0) + 2 * (number % 5 == 0)] for number in numbers]
    names = [f"bit {index}" for index in range(count)]
    rows = [[*map(str, bits(number, count)), label] for number, label in zip(numbers, labels, strict=True)]
    return NumericTable(problem, [*names, "class"], list(range(1, len(rows) + 1)), rows, ",")
