"""Built-in shapes that have no programs: chairs and tables, made of boxes that no primitive equals."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool

from jtrain.recipes.csg.language import SIDE

SAMPLE = "cy(48,48,32,8,12)cu(24,24,40,28)+sp(32,32,48,16)-"
VALIDATION_PROGRAMS = 999
VALIDATION_SHAPES = 100


def furniture(split: str, count: int) -> Iterator[Bool[np.ndarray, "x y z"]]:
    for number in range(count):
        yield _piece(np.random.default_rng([split == "valid", number]))


def _piece(rng: np.random.Generator) -> Bool[np.ndarray, "x y z"]:
    voxels = np.zeros((SIDE,) * 3, bool)
    width, depth, height, slab, leg = rng.integers([26, 26, 18, 5, 4], [56, 50, 34, 14, 11])
    voxels[:width, :depth, height - slab : height] = True
    if rng.random() < 0.25:
        voxels[width // 2 - leg : width // 2 + leg, depth // 2 - leg : depth // 2 + leg, :height] = True
    else:
        for x, y in ((0, 0), (width - leg, 0), (0, depth - leg), (width - leg, depth - leg)):
            voxels[x : x + leg, y : y + leg, :height] = True
    if rng.random() < 0.7:
        voxels[:width, depth - slab : depth, height : rng.integers(height + 16, SIDE)] = True
        if rng.random() < 0.4:
            voxels[:leg, :depth, height : height + 10] = voxels[width - leg : width, :depth, height : height + 10] = (
                True
            )
    return voxels
