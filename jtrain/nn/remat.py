"""Trading time for memory, one layer at a time. Rematerialising a whole model at once would save nothing."""

from collections.abc import Callable
from typing import TypeVar

import flax.linen as nn

Function = TypeVar("Function", bound=Callable)


def remat_if(enabled: bool, function: Function, static: tuple[int, ...] = ()) -> Function:
    """Have the backward pass run `function(module, ...)` again, instead of keeping its activations."""
    return nn.remat(function, static_argnums=static) if enabled else function
