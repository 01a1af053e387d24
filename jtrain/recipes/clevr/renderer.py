"""A small ray tracer, pure, so that it can run inside any compiled program."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int, UInt8

from jtrain.recipes.clevr.scenes import CLEVR, ELEVATION, Properties, Scenes

SHAPES, MATERIALS = (*CLEVR.shapes, "cone"), CLEVR.materials
_CUBE, _SPHERE, _CYLINDER, _CONE = range(4)
_FLOOR = 185.0
_VIEW_WIDTH, _VIEW_HEIGHT, _VIEW_CENTRE = 7.4, 5.92, 0.54
_RAY = 0.0, math.cos(ELEVATION), -math.sin(ELEVATION)
_LIGHT = -0.45, -0.45, 0.77
_FAR = 100.0
_SAMPLES = 2
"""Rays along each side of a pixel."""

Plane = Float[Array, "*shape"]
Vector = tuple[Plane, Plane, Plane]


class Hits(NamedTuple):
    """For each pixel, the nearest object (-1 for the floor), and its surface there, in units of its radius."""

    objects: Int[Array, "h w"]
    point: Vector
    normal: Vector


def render(scene: Scenes, height: int, width: int, properties: Properties = CLEVR) -> UInt8[Array, "h w 3"]:
    hits = trace(scene, height * _SAMPLES, width * _SAMPLES, properties)
    is_metal = jnp.array([name == "metal" for name in properties.materials])[scene.material][hits.objects]
    lit = jnp.maximum(_dot(hits.normal, _LIGHT), 0)
    # A flat mirror under parallel rays would be one even colour, so metal gets bands of sheen that cross each face.
    sheen = jnp.maximum(jnp.sin(3 * _dot(hits.point, (1.0, -0.6, 1.2)) + 2 * lit), 0) ** 2
    brightness = jnp.where(is_metal, 0.45 + 0.3 * lit + 0.3 * sheen, 0.5 + 0.6 * lit)
    glare = is_metal * 130 * sheen**2

    def channel(levels: Float[Array, " objects"]) -> UInt8[Array, "h w"]:
        pixels = jnp.where(hits.objects < 0, _FLOOR, jnp.minimum(levels[hits.objects] * brightness + glare, 255))
        rows = pixels.reshape(height, _SAMPLES, -1).mean(1)
        return jnp.round(rows.reshape(height, width, _SAMPLES).mean(2)).astype(jnp.uint8)

    # As a loop, so that the compiler does not shade each pixel again for each channel.
    return jnp.moveaxis(lax.map(channel, jnp.array([*properties.colors.values()], jnp.float32)[scene.color].T), 0, -1)


def project(scenes: Scenes) -> Float[np.ndarray, "*scenes objects 2"]:
    """Return where each object's centre is seen, as shares of the picture's width and height."""
    heights = np.array([*CLEVR.radii.values()])[scenes.size] * np.where(scenes.shape == _CUBE, math.sqrt(0.5), 1)
    up = scenes.position[..., 1] * math.sin(ELEVATION) + heights * math.cos(ELEVATION)
    return 0.5 + np.stack([scenes.position[..., 0] / _VIEW_WIDTH, (_VIEW_CENTRE - up) / _VIEW_HEIGHT], -1)


def boxes(scene: Scenes, height: int, width: int) -> Int[Array, "objects 4"]:
    """Return the left, top, width and height of each object, with any part that is hidden."""
    alone = jax.vmap(lambda one: trace(one, height, width).objects == 0)(jax.tree.map(lambda x: x[:, None], scene))
    columns, rows = alone.any(1), alone.any(2)
    return jnp.stack([columns.argmax(1), rows.argmax(1), columns.sum(1), rows.sum(1)], 1)


def trace(scene: Scenes, height: int, width: int, properties: Properties = CLEVR) -> Hits:
    across = ((jnp.arange(width) + 0.5) / width - 0.5) * _VIEW_WIDTH
    up = _VIEW_CENTRE - ((jnp.arange(height)[:, None] + 0.5) / height - 0.5) * _VIEW_HEIGHT
    shapes = jnp.array([*map(SHAPES.index, properties.shapes)])[scene.shape]
    radii = jnp.array([*properties.radii.values()])[scene.size]
    angles = 2 * jnp.pi * jnp.asarray(scene.rotation)
    x, y, cosines, sines = *jnp.asarray(scene.position).T, jnp.cos(angles), jnp.sin(angles)
    # A cube's corners reach its radius, as in CLEVR, so its centre is lower.
    heights = jnp.where(shapes == _CUBE, math.sqrt(0.5), 1)

    def origin(which: Int[Array, "*shape"]) -> Vector:
        """Where each ray starts, as seen from an object's centre."""
        radius = radii[which]
        along, above = up * math.sin(ELEVATION), up * math.cos(ELEVATION)
        return (across - x[which]) / radius, (along - y[which]) / radius, above / radius - heights[which]

    def add(index: Int[Array, ""], seen: tuple[Plane, Array]) -> tuple[Plane, Array]:
        depth = _enter(origin(index), shapes[index], cosines[index], sines[index]) * radii[index]
        is_nearer = jnp.asarray(scene.present)[index] & (depth < seen[0])
        return jnp.where(is_nearer, depth, seen[0]), jnp.where(is_nearer, index, seen[1])

    floor = jnp.full((height, width), _FAR), jnp.full((height, width), -1)
    nearest, objects = lax.fori_loop(0, len(shapes), add, floor)
    start, depth = origin(objects), nearest / radii[objects]
    point = start[0], start[1] + depth * _RAY[1], start[2] + depth * _RAY[2]
    return Hits(objects, point, _normal(point, shapes[objects], cosines[objects], sines[objects]))


def _enter(start: Vector, shape: Int[Array, ""], cosine: Plane, sine: Plane) -> Plane:
    """Return how far each ray goes before it enters a solid, which is infinitely far if it misses."""
    x, y, z = start
    half = math.sqrt(0.5)
    middle = -_dot(start, _RAY)
    sphere = [_chord(middle, 1 + middle**2 - _dot(start, start))]
    cylinder = [_chord(-y / _RAY[1], (1 - x**2) / _RAY[1] ** 2), _slab(z, _RAY[2], 1)]
    cube = [
        _slab(x * cosine + y * sine, _RAY[1] * sine, half),
        _slab(y * cosine - x * sine, _RAY[1] * cosine, half),
        _slab(z, _RAY[2], half),
    ]

    def first_common(spans: list[tuple[Plane, Plane]]) -> Plane:
        entry, leaving = spans[0]
        for low, high in spans[1:]:
            entry, leaving = jnp.maximum(entry, low), jnp.minimum(leaving, high)
        return jnp.where(entry < leaving, entry, jnp.inf)

    # Its radius is half the way down from its tip. The slab cuts off the mirror image above that.
    steepness, depth = _RAY[1] ** 2 - _RAY[2] ** 2 / 4, 1 - z
    centre = -(y * _RAY[1] + depth * _RAY[2] / 4) / steepness
    cone = [_chord(centre, centre**2 - (x**2 + y**2 - depth**2 / 4) / steepness), _slab(z, _RAY[2], 1)]
    return jnp.choose(shape, [*map(first_common, (cube, sphere, cylinder, cone))], mode="clip")


def _chord(middle: Plane, half_squared: Plane) -> tuple[Plane, Plane]:
    half = jnp.sqrt(jnp.maximum(half_squared, 0))
    return middle - half, middle + half


def _slab(start: Plane, speed: Plane | float, half: float) -> tuple[Plane, Plane]:
    slowness = 1 / jnp.where(jnp.abs(speed) < 1e-4, 1e-4, speed)
    return -start * slowness - half * jnp.abs(slowness), -start * slowness + half * jnp.abs(slowness)


def _normal(point: Vector, shape: Int[Array, "h w"], cosine: Plane, sine: Plane) -> Vector:
    x, y, z = point
    first, second = x * cosine + y * sine, y * cosine - x * sine
    is_first = abs(first) > abs(second)
    side = jnp.sign(jnp.where(is_first, first, second))
    is_top = jnp.where(
        shape == _CUBE, z > jnp.maximum(abs(first), abs(second)), (shape == _CYLINDER) & (z**2 > x**2 + y**2)
    )
    outward = jnp.where(shape == _CONE, math.sqrt(0.8) * lax.rsqrt(x**2 + y**2 + 1e-9), 1)
    x = jnp.where(shape == _CUBE, side * jnp.where(is_first, cosine, -sine), x * outward)
    y = jnp.where(shape == _CUBE, side * jnp.where(is_first, sine, cosine), y * outward)
    z = jnp.where(shape == _SPHERE, z, jnp.where(shape == _CONE, math.sqrt(0.2), is_top))
    return jnp.where(is_top, 0, x), jnp.where(is_top, 0, y), z


def _dot(first: Vector, second: Vector | tuple[float, float, float]) -> Plane:
    return first[0] * second[0] + first[1] * second[1] + first[2] * second[2]
