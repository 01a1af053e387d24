"""Solids drawn as voxels, from two opposite corners."""

import itertools
from collections.abc import Mapping

import numpy as np
from jaxtyping import Bool
from PIL import Image, ImageDraw

from jtrain.recipes.csg import renderer
from jtrain.recipes.csg.voxels import Solid
from jtrain.runs.pictures import caption_font

_WIDTH, _HEIGHT, _TITLE = 200, 220, 20
_OVERSAMPLING = 2
_COLOURS = ((110, 150, 215), (235, 160, 80))
_SHADES = (0.62, 0.8, 1.0)
# Where a step along x, y and z goes on the page. The eye is at high x, y and z.
_PROJECTION = np.array([[-0.72, 0.3], [0.56, 0.39], [0, -0.8]])


def draw_solids(solids: Mapping[str, Solid]) -> Image.Image:
    """Set solids side by side, each from the front and from the back, under their titles."""
    sheet = Image.new("RGB", (2 * _WIDTH * len(solids), _TITLE + _HEIGHT), "white")
    font = caption_font(13)
    for number, ((title, solid), colour) in enumerate(zip(solids.items(), itertools.cycle(_COLOURS))):
        voxels, left = renderer.unpack(solid), 2 * _WIDTH * number
        sheet.paste(_draw(voxels[::-1, ::-1], colour), (left, _TITLE))
        sheet.paste(_draw(voxels, colour), (left + _WIDTH, _TITLE))
        ImageDraw.Draw(sheet).text((left + _WIDTH, 3), title, "black", font, anchor="ma")
    return sheet


def _draw(voxels: Bool[np.ndarray, "x y z"], colour: tuple[int, int, int]) -> Image.Image:
    side, size = len(voxels), np.array([_WIDTH, _HEIGHT]) * _OVERSAMPLING
    image = Image.new("RGB", tuple(size), "white")
    pen = ImageDraw.Draw(image)

    def project(points: np.ndarray) -> list:
        return ((points / side - 0.5) @ _PROJECTION * 0.72 * size[0] + size / 2).reshape(len(points), -1).tolist()

    # A face's corners, from its voxel's lowest one. The same squares are the three far walls of the volume.
    squares = np.array([np.roll([[0, 0, 0], [0, 1, 0], [0, 1, 1], [0, 0, 1]], axis, 1) for axis in range(3)])
    for wall in project(squares * side):
        pen.polygon(wall, "#f3f5f8", "#c4ccd6", _OVERSAMPLING)
    faces = np.argwhere(np.stack([np.diff(voxels.astype(np.int8), 1, axis, append=0) < 0 for axis in range(3)], -1))
    faces = faces[np.argsort(faces[:, :3].sum(1), kind="stable")]
    places, axes = faces[:, :3], faces[:, 3]
    # Nearer faces are lighter, which tells parallel ones apart.
    shades = np.array(_SHADES)[axes] * (0.7 + 0.45 * places[np.arange(len(faces)), axes] / side)
    fills = (shades[:, None] * colour).clip(0, 255).astype(int).tolist()
    corners = places[:, None] + np.eye(3)[axes][:, None] + squares[axes]
    for outline, fill in zip(project(corners) if len(faces) else [], fills, strict=True):
        pen.polygon(outline, tuple(fill))
    return image.reduce(_OVERSAMPLING)
