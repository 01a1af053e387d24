"""Rematerialisation (gradient checkpointing), which trades time for memory.

Apply it to each layer. Applied to a whole model at once, it saves nothing.
"""

from collections.abc import Callable
from typing import TypeVar

import flax.linen as nn

Function = TypeVar("Function", bound=Callable)


def remat_if(enabled: bool, function: Function, static: tuple[int, ...] = ()) -> Function:
    """If `enabled`, make the backward pass recompute `function(module, ...)` instead of storing its activations.

    `static` gives the positions of the arguments that are not arrays, counting the module as 0.
    """
    return nn.remat(function, static_argnums=static) if enabled else function
