"""A small ray tracer. It is pure, so it can run inside any compiled program."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int, Scalar, UInt8

from jtrain.recipes.clevr.data.synthetic.scenes import CLEVR, COS, SIN, Properties, Scenes

SHAPES, MATERIALS = (*CLEVR.shapes, "cone"), CLEVR.materials
_CUBE, _SPHERE, _CYLINDER, _CONE = range(4)
_HALF_SIDE = math.sqrt(0.5)
"""Half a cube's side, in units of its radius."""
_FLOOR = 185.0
_VIEW_WIDTH, _VIEW_HEIGHT, _VIEW_CENTRE = 7.4, 5.92, 0.54
_RAY = 0.0, COS, -SIN
_LIGHT = -0.45, -0.45, 0.77
_FAR = 100.0
_SUPERSAMPLING = 2
"""Rays along each side of a pixel."""

Plane = Float[Array, "*shape"]
Span = tuple[Plane, Plane]
"""How far along each ray it enters a region, and leaves it."""
Vector = tuple[Plane, Plane, Plane]


class Hits(NamedTuple):
    """For each pixel, the nearest object (-1 for the floor), and its surface there, in units of its radius."""

    objects: Int[Array, "h w"]
    point: Vector
    normal: Vector


def render(scene: Scenes, height: int, width: int, properties: Properties = CLEVR) -> UInt8[Array, "h w 3"]:
    """Return the shaded image of one scene."""
    hits = trace(scene, height * _SUPERSAMPLING, width * _SUPERSAMPLING, properties)
    is_metal = jnp.array([name == "metal" for name in properties.materials])[scene.material][hits.objects]
    lit = jnp.maximum(_dot(hits.normal, _LIGHT), 0)
    # A flat mirror under parallel rays would be one even colour, so metal gets bands of sheen that cross each face.
    sheen = jnp.maximum(jnp.sin(3 * _dot(hits.point, (1.0, -0.6, 1.2)) + 2 * lit), 0) ** 2
    brightness = jnp.where(is_metal, 0.45 + 0.3 * lit + 0.3 * sheen, 0.5 + 0.6 * lit)
    glare = is_metal * 130 * sheen**2

    def channel(levels: Float[Array, " objects"]) -> UInt8[Array, "h w"]:
        pixels = jnp.where(hits.objects < 0, _FLOOR, jnp.minimum(levels[hits.objects] * brightness + glare, 255))
        rows = pixels.reshape(height, _SUPERSAMPLING, -1).mean(1)
        return jnp.round(rows.reshape(height, width, _SUPERSAMPLING).mean(2)).astype(jnp.uint8)

    # As a loop, so that the compiler does not shade each pixel again for each channel.
    return jnp.moveaxis(lax.map(channel, jnp.array([*properties.colors.values()], jnp.float32)[scene.color].T), 0, -1)


def project(scenes: Scenes) -> Float[np.ndarray, "*scenes objects 2"]:
    """Return where each object's centre is, as shares of the picture's width and height."""
    heights = np.array([*CLEVR.radii.values()])[scenes.size] * np.where(scenes.shape == _CUBE, _HALF_SIDE, 1)
    up = scenes.position[..., 1] * SIN + heights * COS
    return 0.5 + np.stack([scenes.position[..., 0] / _VIEW_WIDTH, (_VIEW_CENTRE - up) / _VIEW_HEIGHT], -1)


def boxes(scene: Scenes, height: int, width: int) -> Int[Array, "objects 4"]:
    """Return the left, top, width and height of each object, with any part that is hidden."""
    silhouettes = jax.vmap(lambda one: trace(one, height, width).objects == 0)(
        jax.tree.map(lambda x: x[:, None], scene)
    )
    columns, rows = silhouettes.any(1), silhouettes.any(2)
    return jnp.stack([columns.argmax(1), rows.argmax(1), columns.sum(1), rows.sum(1)], 1)


def trace(scene: Scenes, height: int, width: int, properties: Properties = CLEVR) -> Hits:
    """Cast one parallel ray through each pixel, and return what it hits first."""
    across = ((jnp.arange(width) + 0.5) / width - 0.5) * _VIEW_WIDTH
    up = _VIEW_CENTRE - ((jnp.arange(height)[:, None] + 0.5) / height - 0.5) * _VIEW_HEIGHT
    shapes = jnp.array([*map(SHAPES.index, properties.shapes)])[scene.shape]
    radii = jnp.array([*properties.radii.values()])[scene.size]
    angles = 2 * jnp.pi * jnp.asarray(scene.rotation)
    x, y, cosines, sines = *jnp.asarray(scene.position).T, jnp.cos(angles), jnp.sin(angles)
    # A cube's corners reach its radius, as in CLEVR, so its centre is lower.
    heights = jnp.where(shapes == _CUBE, _HALF_SIDE, 1)

    def origin(which: Int[Array, "*shape"]) -> Vector:
        """Where each ray starts, relative to an object's centre."""
        radius = radii[which]
        return (across - x[which]) / radius, (up * SIN - y[which]) / radius, up * COS / radius - heights[which]

    def add_object(index: Scalar, nearest: tuple[Plane, Array]) -> tuple[Plane, Array]:
        depth = _intersect(origin(index), shapes[index], cosines[index], sines[index]) * radii[index]
        is_nearer = jnp.asarray(scene.present)[index] & (depth < nearest[0])
        return jnp.where(is_nearer, depth, nearest[0]), jnp.where(is_nearer, index, nearest[1])

    floor = jnp.full((height, width), _FAR), jnp.full((height, width), -1)
    nearest, objects = lax.fori_loop(0, len(shapes), add_object, floor)
    start, depth = origin(objects), nearest / radii[objects]
    point = start[0], start[1] + depth * _RAY[1], start[2] + depth * _RAY[2]
    return Hits(objects, point, _normal(point, shapes[objects], cosines[objects], sines[objects]))


def _intersect(start: Vector, shape: Scalar, cosine: Plane, sine: Plane) -> Plane:
    """Return how far each ray goes before it enters a solid, which is infinitely far if it misses."""
    x, y, z = start
    middle = -_dot(start, _RAY)
    sphere = [_chord(middle, 1 + middle**2 - _dot(start, start))]
    cylinder = [_chord(-y / _RAY[1], (1 - x**2) / _RAY[1] ** 2), _slab(z, _RAY[2], 1)]
    cube = [
        _slab(x * cosine + y * sine, _RAY[1] * sine, _HALF_SIDE),
        _slab(y * cosine - x * sine, _RAY[1] * cosine, _HALF_SIDE),
        _slab(z, _RAY[2], _HALF_SIDE),
    ]

    def first_hit(spans: list[Span]) -> Plane:
        entry, leaving = spans[0]
        for low, high in spans[1:]:
            entry, leaving = jnp.maximum(entry, low), jnp.minimum(leaving, high)
        return jnp.where(entry < leaving, entry, jnp.inf)

    # At any height, the cone's radius is half the distance to its tip. The slab cuts off its mirror image.
    steepness, depth = _RAY[1] ** 2 - _RAY[2] ** 2 / 4, 1 - z
    centre = -(y * _RAY[1] + depth * _RAY[2] / 4) / steepness
    cone = [_chord(centre, centre**2 - (x**2 + y**2 - depth**2 / 4) / steepness), _slab(z, _RAY[2], 1)]
    return jnp.choose(shape, [*map(first_hit, (cube, sphere, cylinder, cone))], mode="clip")


def _chord(middle: Plane, half_squared: Plane) -> Span:
    """Return where a ray enters and leaves a quadric."""
    half = jnp.sqrt(jnp.maximum(half_squared, 0))
    return middle - half, middle + half


def _slab(start: Plane, direction: Plane | float, half: float) -> Span:
    """Return where a ray enters and leaves the space between two parallel planes."""
    inverse = 1 / jnp.where(jnp.abs(direction) < 1e-4, 1e-4, direction)
    return -start * inverse - half * jnp.abs(inverse), -start * inverse + half * jnp.abs(inverse)


def _normal(point: Vector, shape: Int[Array, "h w"], cosine: Plane, sine: Plane) -> Vector:
    x, y, z = point
    first, second = x * cosine + y * sine, y * cosine - x * sine
    is_cube, is_first = shape == _CUBE, abs(first) > abs(second)
    side = jnp.sign(jnp.where(is_first, first, second))
    is_top = jnp.where(is_cube, z > jnp.maximum(abs(first), abs(second)), (shape == _CYLINDER) & (z**2 > x**2 + y**2))
    outward = jnp.where(shape == _CONE, math.sqrt(0.8) * lax.rsqrt(x**2 + y**2 + 1e-9), 1)
    x = jnp.where(is_cube, side * jnp.where(is_first, cosine, -sine), x * outward)
    y = jnp.where(is_cube, side * jnp.where(is_first, sine, cosine), y * outward)
    z = jnp.where(shape == _SPHERE, z, jnp.where(shape == _CONE, math.sqrt(0.2), is_top))
    return jnp.where(is_top, 0, x), jnp.where(is_top, 0, y), z


def _dot(first: Vector, second: Vector | tuple[float, float, float]) -> Plane:
    return first[0] * second[0] + first[1] * second[1] + first[2] * second[2]
