"""Pictures of solids, drawn as voxels and seen from two opposite corners."""

import os
from collections.abc import Mapping

import numpy as np
from jaxtyping import Bool
from PIL import Image, ImageDraw

from jtrain.contract.recipe import Outputs
from jtrain.data.source import Example
from jtrain.recipes.csg import language
from jtrain.recipes.csg.data.source import CsgSource
from jtrain.recipes.csg.renderer import Solid, render_one, unpack
from jtrain.reporting.pictures import Gallery, Picture, caption_font, sample_and_worst

_GALLERY_SIZE = 5
_WIDTH, _HEIGHT, _TITLE = 200, 220, 20
_OVERSAMPLING = 2
_COLOURS = ((110, 150, 215), (235, 160, 80))
_SHADES = (0.62, 0.8, 1.0)
# Where a step along x, y and z moves in the image. The camera is at high x, y and z.
_PROJECTION = np.array([[-0.72, 0.3], [0.56, 0.39], [0, -0.8]])


def galleries(source: CsgSource, outputs: Outputs, grid: int) -> list[Gallery]:
    """Draw a sample of the shapes and the worst ones, each beside the rendering of its predicted program."""

    def draw(index: int) -> Picture:
        program, solid = outputs[index]["program"], _solid_of(source.example(index, None), grid)
        texts = {"Input": os.path.basename(source.name(index)), "Output": language.to_text(program)}
        image = draw_solids({"Input": solid, "Output": render_one(program, grid)})
        return Picture(image, {"IoU": f"{outputs[index]['iou']:.2f}"}, texts)

    return sample_and_worst("shapes", list(outputs), lambda x: float(outputs[x]["iou"]), draw, _GALLERY_SIZE)


def picture(example: Example, grid: int) -> Picture:
    """Draw a training example, with its program if it has one."""
    labels = {"Program": language.to_text(language.instructions()[example["tokens"]])} if "tokens" in example else {}
    return Picture(draw_solids({"Front and back": _solid_of(example, grid)}), labels)


def draw_solids(solids: Mapping[str, Solid]) -> Image.Image:
    """Draw one or two solids side by side, each from the front and from the back, under their titles."""
    canvas = Image.new("RGB", (2 * _WIDTH * len(solids), _TITLE + _HEIGHT), "white")
    for number, (title, solid) in enumerate(solids.items()):
        voxels, colour, left = unpack(solid), _COLOURS[number], 2 * _WIDTH * number
        canvas.paste(_draw_view(voxels[::-1, ::-1], colour), (left, _TITLE))
        canvas.paste(_draw_view(voxels, colour), (left + _WIDTH, _TITLE))
        ImageDraw.Draw(canvas).text((left + _WIDTH, 3), title, "black", caption_font(13), anchor="ma")
    return canvas


def _solid_of(example: Example, grid: int) -> Solid:
    return example["solid"] if "solid" in example else render_one(language.instructions()[example["tokens"]], grid)


def _draw_view(voxels: Bool[np.ndarray, "x y z"], colour: tuple[int, int, int]) -> Image.Image:
    side, size = len(voxels), np.array([_WIDTH, _HEIGHT]) * _OVERSAMPLING
    image = Image.new("RGB", tuple(size), "white")
    draw = ImageDraw.Draw(image)

    def project(points: np.ndarray) -> list:
        """Return the image coordinates of each square's four corners, as one flat list for each square."""
        return ((points / side - 0.5) @ _PROJECTION * 0.72 * size[0] + size / 2).reshape(-1, 8).tolist()

    # The corners of a unit square that faces along each axis. Scaled up, these are the volume's three far walls.
    squares = np.array([np.roll([[0, 0, 0], [0, 1, 0], [0, 1, 1], [0, 0, 1]], axis, 1) for axis in range(3)])
    for wall in project(squares * side):
        draw.polygon(wall, "#f3f5f8", "#c4ccd6", _OVERSAMPLING)
    # The visible faces, as a voxel and an axis each, are painted from back to front.
    is_face = np.stack([voxels & np.diff(voxels, 1, axis, append=False) for axis in range(3)], -1)
    faces = np.column_stack(np.unravel_index(np.flatnonzero(is_face), is_face.shape))
    faces = faces[np.argsort(faces[:, :3].sum(1), kind="stable")]
    positions, axes = faces[:, :3], faces[:, 3]
    # Nearer faces are lighter, which tells parallel ones apart.
    shades = np.array(_SHADES)[axes] * (0.7 + 0.45 * positions[np.arange(len(faces)), axes] / side)
    fills = (shades[:, None] * colour).clip(0, 255).astype(int).tolist()
    corners = positions[:, None] + np.eye(3)[axes][:, None] + squares[axes]
    for outline, fill in zip(project(corners), fills, strict=True):
        draw.polygon(outline, tuple(fill))
    return image.reduce(_OVERSAMPLING)
