"""Random scenes of solids on a floor. x runs to the viewer's right, y away from the viewer, and z up."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jtrain.recipes.clevr.symbolic import Description

ATTRIBUTES = {
    "size": ("small", "large"),
    "color": ("gray", "red", "blue", "green", "brown", "purple", "cyan", "yellow"),
    "material": ("rubber", "metal"),
    "shape": ("cube", "sphere", "cylinder"),
}
RADII = np.array([0.35, 0.7], np.float32)
EXTENT = 3.0
ELEVATION = math.radians(40)
"""How steeply the camera looks down."""
RELATIONS = {"left": (0, -1), "right": (0, 1), "front": (1, -1), "behind": (1, 1)}
"""Each one's axis and sign."""

_FEWEST, _MOST = 3, 6
# As in CLEVR: the least gap between two objects, and the least offset along each axis, which keeps relations clear.
_GAP, _MARGIN = 0.25, 0.4
# The least distance between two centres in the picture, as a share of their radii. Objects overlap, but none is lost.
_APART = 0.85


class Scenes(NamedTuple):
    """Attributes are indices into `ATTRIBUTES`. The objects that are present come first."""

    present: Bool[np.ndarray, "*scenes objects"]
    size: Int[np.ndarray, "*scenes objects"]
    color: Int[np.ndarray, "*scenes objects"]
    material: Int[np.ndarray, "*scenes objects"]
    shape: Int[np.ndarray, "*scenes objects"]
    position: Float[np.ndarray, "*scenes objects 2"]
    rotation: Float[np.ndarray, "*scenes objects"]
    """In turns."""

    def select(self, rows: int | slice | np.ndarray) -> "Scenes":
        return Scenes(*(field[rows] for field in self))


def sample_scenes(count: int, rng: np.random.Generator) -> Scenes:
    shape = count, _MOST
    scenes = Scenes(
        present=np.arange(_MOST) < rng.integers(_FEWEST, _MOST + 1, (count, 1)),
        **{name: rng.integers(len(values), size=shape, dtype=np.int32) for name, values in ATTRIBUTES.items()},
        position=np.zeros((*shape, 2), np.float32),
        rotation=rng.random(shape, np.float32),
    )
    # Only the places are drawn again, since rejecting whole scenes would favour few and small objects.
    waiting = np.arange(count)
    while len(waiting):
        rows = np.resize(waiting, max(len(waiting), 1024))
        trials = scenes.select(rows)._replace(position=rng.uniform(-EXTENT, EXTENT, (len(rows), _MOST, 2)))
        is_valid = are_valid(trials)
        scenes.position[rows[is_valid]] = trials.position[is_valid]
        waiting = np.setdiff1d(waiting, rows[is_valid])
    return scenes


def are_valid(scenes: Scenes) -> Bool[np.ndarray, "*scenes"]:
    first, second = np.triu_indices(scenes.present.shape[-1], 1)
    radii = RADII[scenes.size]
    across, along, up = (x[..., first] - x[..., second] for x in (*np.moveaxis(scenes.position, -1, 0), radii))
    reach, upward = radii[..., first] + radii[..., second], along * math.sin(ELEVATION) + up * math.cos(ELEVATION)
    is_clear = (
        (np.minimum(abs(across), abs(along)) >= _MARGIN)
        & (across**2 + along**2 >= (reach + _GAP) ** 2)
        & (across**2 + upward**2 >= (_APART * reach) ** 2)
    )
    return (is_clear | ~scenes.present[..., second]).all(-1)


def describe(scene: Scenes) -> Description:
    places = scene.position[scene.present].tolist()
    objects = [
        {name: values[getattr(scene, name)[index]] for name, values in ATTRIBUTES.items()}
        for index in range(len(places))
    ]
    relationships = {
        name: [[j for j, other in enumerate(places) if (other[axis] - own[axis]) * sign > 0] for own in places]
        for name, (axis, sign) in RELATIONS.items()
    }
    return {"objects": objects, "relationships": relationships}
