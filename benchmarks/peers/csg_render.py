"""A CSG renderer in NumPy, with a byte for each voxel and a cache of rendered primitives."""

import functools

import numpy as np
from jaxtyping import Bool

from jtrain.recipes.csg.language import CUBE, END, INTERSECTION, SIDE, SPHERE, UNION, Program


@functools.cache
def primitive(kind: int, x: int, y: int, z: int, size: int, height: int) -> Bool[np.ndarray, "x y z"]:
    dx, dy, dz = (
        abs(coordinates - centre)
        for coordinates, centre in zip(np.indices((SIDE,) * 3, sparse=True), (x, y, z), strict=True)
    )
    if kind == SPHERE:
        return dx**2 + dy**2 + dz**2 <= (size - 1) ** 2
    if kind == CUBE:
        return np.maximum(np.maximum(dx, dy), dz) <= (size - 1) // 2
    return (dx**2 + dy**2 <= (size - 1) ** 2) & (dz <= (height - 1) // 2)


def render(program: Program) -> Bool[np.ndarray, "x y z"]:
    stack = []
    for kind, *numbers in program.tolist():
        if kind == END:
            break
        if kind < UNION:
            stack.append(primitive(kind, *numbers))
        else:
            second, first = stack.pop(), stack.pop()
            stack.append(
                first | second if kind == UNION else first & second if kind == INTERSECTION else first & ~second
            )
    return stack[0]
