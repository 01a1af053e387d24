"""The prior over scenes of a fixed number of objects, and small moves between them."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, PRNGKeyArray

from jtrain.recipes.clevr.scenes import EXTENT, Properties, Scenes, are_valid

_POSITION_STEP, _ROTATION_STEP, _REDRAWN = 0.3, 0.05, 0.2
_TRIALS, _MOST_ROUNDS = 128, 1000


@dataclasses.dataclass(frozen=True)
class Latents:
    properties: Properties
    objects: int

    def is_valid(self, scene: Scenes) -> Bool[Array, "*scenes"]:
        return jnp.asarray(are_valid(scene, self.properties))

    def draw(self, key: PRNGKeyArray) -> Scenes:
        """Draw whole scenes until one is valid. If there is no room for the objects, the result is invalid."""

        def attempt(search: tuple[Array, Scenes]) -> tuple[Array, Scenes]:
            trials = self._any(jax.random.fold_in(key, search[0]), _TRIALS)
            first_valid = self.is_valid(trials).argmax()
            return search[0] + 1, jax.tree.map(lambda x: x[first_valid], trials)

        first = attempt((jnp.int32(0), self._any(key)))
        return lax.while_loop(lambda search: (search[0] < _MOST_ROUNDS) & ~self.is_valid(search[1]), attempt, first)[1]

    def propose(self, key: PRNGKeyArray, scene: Scenes) -> Scenes:
        """Move one object, and draw some of its attributes again. Positions and turns wrap around."""
        which, fresh, redrawn, position, rotation = jax.random.split(key, 5)
        is_moved = jnp.arange(self.objects) == jax.random.randint(which, (), 0, self.objects)
        names, other = self.properties.attributes, self._any(fresh)
        changes = jax.random.bernoulli(redrawn, _REDRAWN, (len(names), 1)) & is_moved

        def shifted(x: Float[Array, "objects ..."], key: PRNGKeyArray, step: float, low: float, high: float) -> Array:
            moved = (x + step * jax.random.normal(key, x.shape) - low) % (high - low) + low
            return jax.vmap(jnp.where)(is_moved, moved, x)

        return scene._replace(
            **{
                name: jnp.where(own, getattr(other, name), getattr(scene, name))
                for name, own in zip(names, changes, strict=True)
            },
            position=shifted(jnp.asarray(scene.position), position, _POSITION_STEP, -EXTENT, EXTENT),
            rotation=shifted(jnp.asarray(scene.rotation), rotation, _ROTATION_STEP, 0, 1),
        )

    def _any(self, key: PRNGKeyArray, *batch: int) -> Scenes:
        attributes = self.properties.attributes
        x, y, rotation, *chances = jax.random.uniform(key, (3 + len(attributes), *batch, self.objects))
        drawn = {name: jnp.int32(own * len(attributes[name])) for name, own in zip(attributes, chances, strict=True)}
        return Scenes(
            jnp.ones(x.shape, bool), **drawn, position=EXTENT * (2 * jnp.stack([x, y], -1) - 1), rotation=rotation
        )
