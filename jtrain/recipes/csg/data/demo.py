"""The built-in demo data: random programs or, for self-training, chairs and tables that no program builds exactly."""

import numpy as np
from jaxtyping import Bool

from jtrain.data.dataset import DEMO
from jtrain.errors import InputError
from jtrain.recipes.csg.config import LENGTHS, CsgConfig
from jtrain.recipes.csg.data.dataset import CsgDataset, ProgramDataset, collect_shapes
from jtrain.recipes.csg.data.preprocess import read_shapes
from jtrain.recipes.csg.data.sampler import SPLITS, sample_programs
from jtrain.recipes.csg.language import SIDE

SAMPLE_PROGRAM = "cy(48,48,32,8,12)cu(24,24,40,28)+sp(32,32,48,16)-"
VALIDATION_PROGRAMS = 999
VALIDATION_SHAPES = 100
_MAX_SHAPES = 100_000


def demo_dataset(split: str, settings: CsgConfig) -> CsgDataset:
    """Return the demo data for one of `SPLITS`."""
    data, valid_count = settings.data, VALIDATION_SHAPES if settings.self_trains else VALIDATION_PROGRAMS
    if settings.self_trains and data.demo_examples > _MAX_SHAPES:
        raise InputError(f"There are at most {_MAX_SHAPES:,} built-in shapes. Lower data.demo_examples.")
    if not settings.self_trains and data.max_tokens < LENGTHS[-1]:
        raise InputError(f"The built-in programs have up to {LENGTHS[-1]} tokens. Raise data.max_tokens.")
    count = data.demo_examples if split == "train" else valid_count
    if not settings.self_trains:
        return ProgramDataset(DEMO, sample_programs(split, count))
    shapes = (shape for i in range(count) for shape in read_shapes(furniture(split, i), f"{split} {i}", data))
    return collect_shapes(DEMO, shapes)


def furniture(split: str, number: int) -> Bool[np.ndarray, "x y z"]:
    """Return a random chair or table, which depends only on the split and its number."""
    rng, voxels = np.random.default_rng([SPLITS.index(split), number]), np.zeros((SIDE,) * 3, bool)
    width, depth, height, slab, leg = rng.integers([26, 26, 18, 5, 4], [56, 50, 34, 14, 11])
    sides = np.r_[:leg, width - leg : width]
    voxels[:width, :depth, height - slab : height] = True
    if rng.random() < 0.25:  # One central leg instead of four.
        voxels[width // 2 - leg : width // 2 + leg, depth // 2 - leg : depth // 2 + leg, :height] = True
    else:
        voxels[sides[:, None], np.r_[:leg, depth - leg : depth], :height] = True
    if rng.random() < 0.7:  # A backrest.
        voxels[:width, depth - slab : depth, height : rng.integers(height + 16, SIDE)] = True
        if rng.random() < 0.4:  # Armrests.
            voxels[sides, :depth, height : height + 10] = True
    return voxels
