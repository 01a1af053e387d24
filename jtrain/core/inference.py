"""A stream of a user's inputs through a model."""

import itertools
from collections.abc import Iterable, Iterator
from typing import TypeVar

from jtrain.core.recipe import Infer
from jtrain.data.source import Example

About = TypeVar("About")


def infer_in_order(
    prepared: Iterable[tuple[About, Example | str]], infer: Infer, at_a_time: int = 256
) -> Iterator[tuple[About, Example | str]]:
    """Replace each example by the model's outputs. A text, which says why an input is of no use, is passed on.

    Only `at_a_time` inputs are held: enough to fill batches of like shape.
    """
    remaining = iter(prepared)
    while chunk := list(itertools.islice(remaining, at_a_time)):
        outputs = iter(infer([example for _, example in chunk if not isinstance(example, str)]))
        yield from ((about, example if isinstance(example, str) else next(outputs)) for about, example in chunk)
