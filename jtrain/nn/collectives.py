"""Operations across devices, for code that must work under both `jit` and `pmap`."""

from typing import TypeVar

from jax import Array, lax
from jaxtyping import Int

DEVICE_AXIS = "devices"

Tree = TypeVar("Tree")


def sum_over_devices(tree: Tree) -> Tree:
    """Under `pmap`, add up the devices' values. Under `jit` a value already covers the whole batch."""
    return lax.psum(tree, DEVICE_AXIS) if _is_under_pmap() else tree


def device_index() -> Int[Array, ""] | int:
    """Return this device's index under `pmap`, and 0 otherwise."""
    return lax.axis_index(DEVICE_AXIS) if _is_under_pmap() else 0


def _is_under_pmap() -> bool:
    try:
        lax.axis_size(DEVICE_AXIS)
    except NameError:
        return False
    return True
