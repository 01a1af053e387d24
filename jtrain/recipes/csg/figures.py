"""Pictures of solids, drawn as voxels and seen from two opposite corners."""

import functools
import itertools
import os
from collections.abc import Mapping

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8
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
_SIZE = np.array([_WIDTH, _HEIGHT]) * _OVERSAMPLING
# The corners of a unit square that faces along each axis.
_SQUARES = np.array([np.roll([[0, 0, 0], [0, 1, 0], [0, 1, 1], [0, 0, 1]], axis, 1) for axis in range(3)])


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
    side = len(voxels)
    # The visible faces, as a voxel and an axis each, are painted from back to front.
    is_face = np.stack([voxels & np.diff(voxels, 1, axis, append=False) for axis in range(3)], -1)
    faces = np.column_stack(np.unravel_index(np.flatnonzero(is_face), is_face.shape))
    faces = faces[np.argsort(faces[:, :3].sum(1), kind="stable")]
    positions, axes = faces[:, :3], faces[:, 3]
    # Nearer faces are lighter, which tells parallel ones apart.
    shades = np.array(_SHADES)[axes] * (0.7 + 0.45 * positions[np.arange(len(faces)), axes] / side)
    fills = np.full((len(faces), 4), 255, np.uint8)
    fills[:, :3] = (shades[:, None] * colour).clip(0, 255)
    corners = _project((positions + np.eye(3)[axes]) / side).astype(int) @ (1, _SIZE[0])
    image = _draw_walls().copy()
    # All faces along an axis have one shape. Where several reach a pixel, NumPy keeps the last.
    image.view(np.uint32).ravel()[corners[:, None] + _face_offsets(side)[axes]] = fills.view(np.uint32)
    return Image.fromarray(image).convert("RGB").reduce(_OVERSAMPLING)


def _project(points: Float[np.ndarray, "*n 3"]) -> Float[np.ndarray, "*n 2"]:
    """Return where points of the unit cube lie in the image."""
    return (points - 0.5) @ _PROJECTION * 0.72 * _SIZE[0] + _SIZE / 2


@functools.cache
def _draw_walls() -> UInt8[np.ndarray, "height width 4"]:
    """Draw the volume's three far walls."""
    image = Image.new("RGBA", tuple(_SIZE), "white")
    for wall in _project(_SQUARES):
        ImageDraw.Draw(image).polygon(wall.ravel().tolist(), "#f3f5f8", "#c4ccd6", _OVERSAMPLING)
    return np.asarray(image)


@functools.cache
def _face_offsets(side: int) -> Int[np.ndarray, "3 pixels"]:
    """Return the pixels of a face along each axis, as offsets from its first corner in the flattened image."""
    centre = _SIZE // 2
    offsets = []
    for square in _project(_SQUARES / side):
        mask = Image.new("1", tuple(_SIZE))
        # A face may begin anywhere within its first pixel, and must leave no gap beside the next.
        for shift in itertools.product((0, 0.99), repeat=2):
            ImageDraw.Draw(mask).polygon((square - square[0] + centre + shift).ravel().tolist(), 1)
        offsets.append(np.flatnonzero(np.asarray(mask)) - centre @ (1, _SIZE[0]))
    return np.stack([np.resize(x, max(map(len, offsets))) for x in offsets])
