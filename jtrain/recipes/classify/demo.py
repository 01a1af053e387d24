"""Built-in images: grey, noisy scenes of a few signs, each sign standing for a task."""

import functools
import zlib
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from jtrain.data.images import encode_png
from jtrain.errors import InputError
from jtrain.recipes.classify.labelled import UNCERTAIN, Labelled, Tasks
from jtrain.runs.pictures import FONT_FOLDER

_SIGNS = "●▲✚□★◐♥☾✖≡♣◎▽♪"
_NAMES = ("disc", "triangle", "cross", "square")
_SIZE = 64
_MOST_VALIDATION_IMAGES = 500
_VOTES = {"train": 3, "valid": 1, "dense": 5}


class DemoImages(Labelled):
    """With `votes`, raters say whether there is a disc. They tend to miss a faint one, or to fall for a triangle."""

    def __init__(self, split: str, count: int, tasks: Sequence[str], votes: str | None) -> None:
        count = count if split == "train" else min(max(count // 4, 2), _MOST_VALIDATION_IMAGES)
        names = _NAMES if votes or not tasks else tasks
        if len(names) > len(_SIGNS):
            raise InputError(f"The demo images have at most {len(_SIGNS)} tasks. Name your own in data.train.")
        self._seed = zlib.crc32(split.encode())
        rng = np.random.default_rng(self._seed)
        # Each quarter of the image holds one sign, or none.
        self._signs = np.where(rng.random((count, 4)) < 0.55, rng.integers(len(names), size=(count, 4)), -1)
        self._contrasts = rng.uniform(0.15, 1, (count, 4))
        strengths = (self._contrasts[..., None] * (self._signs[..., None] == np.arange(len(names)))).max(1)
        self.origin, self.names = f"the demo's {split} images", [f"{split}-{row + 1}" for row in range(count)]
        self.checksums = np.array([zlib.crc32(row.tobytes()) for row in self._contrasts], np.uint32)
        self.tasks, self.labels = Tasks(list(names), exclusive=False), (strengths > 0).astype(np.int8)
        if votes:
            belief = 1 / (1 + np.exp(3 - 9 * strengths[:, 0] - 1.5 * strengths[:, 1]))
            positive = rng.binomial(_VOTES[split], belief)
            self.set_votes(np.column_stack([_VOTES[split] - positive, positive]), votes)
        elif split == "train":
            self.labels[rng.random(self.labels.shape) < 0.05] = UNCERTAIN

    def image(self, row: int) -> Image.Image:
        rng = np.random.default_rng([self._seed, row])
        scene = Image.new("L", (_SIZE, _SIZE), paper := int(rng.integers(40, 120)))
        for quarter, (sign, contrast) in enumerate(zip(self._signs[row], self._contrasts[row], strict=True)):
            if sign >= 0:
                centre = (np.array(divmod(quarter, 2)) + rng.uniform(0.35, 0.65, 2)) * _SIZE / 2
                font = _font(int(rng.integers(17, 26)))
                ImageDraw.Draw(scene).text(tuple(centre), _SIGNS[sign], paper + int(120 * contrast), font, anchor="mm")
        return Image.fromarray((np.asarray(scene) + rng.normal(0, 12, (_SIZE, _SIZE))).clip(0, 255).astype(np.uint8))

    def content(self, row: int) -> bytes:
        return encode_png(self.image(row))


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(FONT_FOLDER / "DejaVuSans.ttf", size, layout_engine=ImageFont.Layout.BASIC)
