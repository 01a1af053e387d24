"""Random scenes of solids on a floor. x runs to the viewer's right, y away from the viewer, and z up."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jtrain.recipes.clevr.data.symbolic import SceneGraph


class Properties(NamedTuple):
    """The values that each attribute of an object may take."""

    radii: Mapping[str, float]
    colors: Mapping[str, tuple[int, int, int]]
    materials: tuple[str, ...]
    shapes: tuple[str, ...]

    @property
    def attributes(self) -> dict[str, tuple[str, ...]]:
        return {"size": (*self.radii,), "color": (*self.colors,), "material": self.materials, "shape": self.shapes}


CLEVR = Properties(
    {"small": 0.35, "large": 0.7},
    {
        **{"gray": (87, 87, 87), "red": (173, 35, 35), "blue": (42, 75, 215), "green": (29, 105, 20)},
        **{"brown": (129, 74, 25), "purple": (129, 38, 192), "cyan": (41, 208, 208), "yellow": (255, 238, 51)},
    },
    ("rubber", "metal"),
    ("cube", "sphere", "cylinder"),
)
ATTRIBUTES = CLEVR.attributes
EXTENT = 3.0
ELEVATION = math.radians(40)
"""How steeply the camera looks down."""
SIN, COS = math.sin(ELEVATION), math.cos(ELEVATION)
RELATIONS = {"left": (0, -1), "right": (0, 1), "front": (1, -1), "behind": (1, 1)}
"""The axis and sign of each spatial relation."""

ArrayT = np.ndarray | jax.Array
Attribute = Int[ArrayT, "*scenes objects"]

_MIN_OBJECTS, _MAX_OBJECTS = 3, 6
# As in CLEVR: the least gap between two objects, and the least offset along each axis, which keeps relations clear.
_GAP, _MARGIN = 0.25, 0.4
# The least distance between two centres in the picture, as a share of their radii. Objects may overlap, but not fully.
_MIN_SEPARATION = 0.85


class Scenes(NamedTuple):
    """Scenes as arrays. Attributes are indices into a `Properties`. The objects that are present come first."""

    present: Bool[ArrayT, "*scenes objects"]
    size: Attribute
    color: Attribute
    material: Attribute
    shape: Attribute
    position: Float[ArrayT, "*scenes objects 2"]
    rotation: Float[ArrayT, "*scenes objects"]
    """In whole turns."""

    def select(self, rows: int | slice | np.ndarray) -> "Scenes":
        return Scenes(*(field[rows] for field in self))


def sample_scenes(count: int, rng: np.random.Generator) -> Scenes:
    """Sample valid scenes of three to six objects."""
    shape = count, _MAX_OBJECTS
    scenes = Scenes(
        present=np.arange(_MAX_OBJECTS) < rng.integers(_MIN_OBJECTS, _MAX_OBJECTS + 1, (count, 1)),
        **{name: rng.integers(len(values), size=shape, dtype=np.int32) for name, values in ATTRIBUTES.items()},
        position=np.zeros((*shape, 2), np.float32),
        rotation=rng.random(shape, np.float32),
    )
    # Only the positions are sampled again, since rejecting whole scenes would favour few and small objects.
    pending = np.arange(count)
    while len(pending):
        rows = np.resize(pending, max(len(pending), 1024))
        trials = scenes.select(rows)._replace(position=rng.uniform(-EXTENT, EXTENT, (len(rows), _MAX_OBJECTS, 2)))
        is_valid = are_valid(trials)
        scenes.position[rows[is_valid]] = trials.position[is_valid]
        pending = np.setdiff1d(pending, rows[is_valid])
    return scenes


def are_valid(scenes: Scenes, properties: Properties = CLEVR) -> Bool[ArrayT, "*scenes"]:
    """Whether all objects keep their distances, on the floor and in the image. It takes NumPy or JAX arrays."""
    xp = scenes.position.__array_namespace__()
    first, second = np.triu_indices(scenes.present.shape[-1], 1)
    radii = xp.asarray([*properties.radii.values()], dtype=np.float32)[scenes.size]
    across, along, up = (x[..., first] - x[..., second] for x in (*xp.moveaxis(scenes.position, -1, 0), radii))
    reach, upward = radii[..., first] + radii[..., second], along * SIN + up * COS
    is_clear = (
        (xp.minimum(abs(across), abs(along)) >= _MARGIN)
        & (across**2 + along**2 >= (reach + _GAP) ** 2)
        & (across**2 + upward**2 >= (_MIN_SEPARATION * reach) ** 2)
    )
    return (is_clear | ~scenes.present[..., second]).all(-1)


def scene_graph(scene: Scenes, properties: Properties = CLEVR) -> SceneGraph:
    """Describe one scene as CLEVR's JSON does."""
    places, radii = scene.position[scene.present].tolist(), [*properties.radii.values()]
    objects = [
        {name: values[getattr(scene, name)[index]] for name, values in properties.attributes.items()}
        | {"3d_coords": [*place, radii[scene.size[index]]], "rotation": 360 * float(scene.rotation[index])}
        for index, place in enumerate(places)
    ]
    relationships = {
        name: [[j for j, other in enumerate(places) if (other[axis] - own[axis]) * sign > 0] for own in places]
        for name, (axis, sign) in RELATIONS.items()
    }
    return {"objects": objects, "relationships": relationships}
