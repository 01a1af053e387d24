"""What the probed scenes are made of, and who draws them."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, UInt8
from PIL import Image

from jtrain.data import image_inputs, text
from jtrain.data.images import ImageError
from jtrain.errors import InputError, import_named
from jtrain.recipes.clevr import renderer, scenes, stores
from jtrain.recipes.clevr.scenes import Properties, Scenes


def choose_properties(file: str | None, without: Sequence[str], added: Sequence[str]) -> Properties:
    properties = _read_properties(file) if file else scenes.CLEVR
    for shape in set(without) - {*properties.shapes}:
        raise InputError(f"--without names {shape}, but the shapes are {', '.join(properties.shapes)}.")
    if not (shapes := tuple(dict.fromkeys(shape for shape in (*properties.shapes, *added) if shape not in without))):
        raise InputError("--without leaves no shape.")
    return properties._replace(shapes=shapes)


def _read_properties(file: str) -> Properties:
    content = text.read_json(file)
    try:
        sizes = {name: float(radius) for name, radius in content["sizes"].items()}
        colors = {name: (int(red), int(green), int(blue)) for name, (red, green, blue) in content["colors"].items()}
        properties = Properties(sizes, colors, tuple(content["materials"].keys()), tuple(content["shapes"].keys()))
        if all(properties) and all(0 < x < 3 for x in sizes.values()) and np.isin([*colors.values()], range(256)).all():
            return properties
    except (KeyError, TypeError, AttributeError, ValueError):
        pass
    raise InputError(
        f"{file} must be like CLEVR's properties.json: `shapes` and `materials` with a key for each, `colors` with "
        "three levels from 0 to 255 for each, and `sizes` with a radius between 0 and 3 for each."
    )


class Camera:
    """The built-in renderer, or a user's function from a scene's description to an image."""

    def __init__(self, properties: Properties, own: str | None) -> None:
        self._properties, self._own = properties, import_named("renderer", own) if own else None
        self.failure: InputError | None = None
        """What went wrong in the user's function, since no exception can leave a compiled program whole."""
        known = *renderer.SHAPES, *renderer.MATERIALS
        if not own and (unknown := {*properties.shapes, *properties.materials} - {*known}):
            raise InputError(
                f"The built-in renderer has no {min(unknown)}, only {', '.join(known)}. Name your own with --renderer."
            )

    def shoot(self, several: Scenes, wanted: Bool[Array, " n"], size: Sequence[int]) -> UInt8[Array, "n h w 3"]:
        """The picture of a scene that is not `wanted` may be blank."""
        blank = jnp.zeros((*size, 3), jnp.uint8)

        def built_in(job: tuple[Scenes, Array]) -> UInt8[Array, "h w 3"]:
            return jax.lax.cond(
                job[1], lambda: renderer.render(job[0], size[0], size[1], self._properties), lambda: blank
            )

        def on_host(several: Scenes, wanted: Array) -> UInt8[np.ndarray, "n h w 3"]:
            pictures, several = np.zeros((len(wanted), *size, 3), np.uint8), jax.device_get(several)
            for row in np.flatnonzero(wanted).tolist():
                if photo := self._own_photo(several.select(row)):
                    pictures[row] = stores.resize(photo, size)
            return pictures

        if not self._own:
            return jax.lax.map(built_in, (several, wanted))
        return jax.pure_callback(on_host, jax.ShapeDtypeStruct((len(wanted), *size, 3), jnp.uint8), several, wanted)

    def _own_photo(self, scene: Scenes) -> Image.Image | None:
        assert self._own
        try:
            return (
                None if self.failure else image_inputs.open_image(self._own(scenes.describe(scene, self._properties)))
            )
        except ImageError as error:
            self.failure = InputError(f"What --renderer returned {error}.")
        except Exception as error:
            self.failure = InputError(f"--renderer failed with {error!r}.")
        return None
