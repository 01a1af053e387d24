"""Initial weights for CSGNet's embedding and output layer, from the geometry of each token's primitive.

With random weights the 6,631 primitives are unrelated classes, and each has to be learnt from its own examples. With
random Fourier features (Rahimi and Recht, 2007) of its place and size, an example also teaches the primitives near it.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from jtrain.recipes.csg import language
from jtrain.recipes.csg.language import CENTRES, PRIMITIVES, SIZES, UNION

_FREQUENCY = 0.6
"""The standard deviation of the frequencies, in radians for each step between the vocabulary's centres or sizes."""


def embedding(key: PRNGKeyArray, shape: Any, dtype: Any = jnp.float32, *_: Any) -> Float[Array, "tokens d"]:
    """Return a row for each token, with a variance of about 1. Tokens that are not primitives get random rows."""
    (tokens, width), keys, geometry = shape, jax.random.split(key, 4), _geometry()
    size = geometry.shape[1], width
    # Each feature ignores about half of the coordinates, so that one of them can be learnt before the others.
    frequencies = _FREQUENCY * jax.random.normal(keys[0], size) * jax.random.bernoulli(keys[1], shape=size)
    phases = jax.random.uniform(keys[2], (width,), maxval=2 * np.pi)
    features = 2**0.5 * jnp.cos(jnp.matmul(geometry, frequencies, precision="highest") + phases)
    return jnp.concatenate([features, jax.random.normal(keys[3], (tokens - PRIMITIVES, width))]).astype(dtype)


def output_kernel(key: PRNGKeyArray, shape: Any, dtype: Any = jnp.float32, *_: Any) -> Float[Array, "d tokens"]:
    """Return a column for each token, with a norm of about 1."""
    return embedding(key, shape[::-1], dtype).T * shape[0] ** -0.5


def _geometry() -> Float[np.ndarray, "primitives 8"]:
    """Return each primitive's kind, centre, half width and half height."""
    primitives = language.instructions()[:PRIMITIVES]
    kinds, extents = np.eye(UNION)[primitives[:, 0]], language.half_extents(primitives)[:, 1:]
    return np.hstack([kinds, primitives[:, 1:4] / CENTRES.step, extents / SIZES.step]).astype(np.float32)
