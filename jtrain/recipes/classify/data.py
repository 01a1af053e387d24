"""From labelled images to examples."""

import dataclasses
import hashlib

import numpy as np
from jaxtyping import Int, UInt8
from ml_collections import ConfigDict
from PIL import Image, ImageEnhance, ImageOps

from jtrain.data.source import Example, Source
from jtrain.recipes.classify.labelled import NEGATIVE, POSITIVE
from jtrain.recipes.classify.sets import Selection


@dataclasses.dataclass(frozen=True)
class Framing:
    """The short side is scaled to `size`, and a square of `crop` is cut: at random in training, else centred."""

    size: int
    crop: int
    flip: bool
    rotation: float
    zoom: float
    brightness: float
    contrast: float
    sharpness: float

    @classmethod
    def of(cls, config: ConfigDict) -> "Framing":
        return cls(config.data.size, config.data.crop or config.data.size, **config.augment)

    def __call__(self, image: Image.Image, rng: np.random.Generator | None = None) -> UInt8[np.ndarray, "crop crop 3"]:
        size = self.size if rng is None else int(self.size * (1 + self.zoom * rng.random()))
        scaled = np.array(image.size) * size // min(image.size)
        spare = scaled - self.crop
        corner = np.rint(spare / 2) if rng is None else rng.integers(spare + 1)
        # Resizing just the part that is kept gives the same pixels, however long the other side is.
        box = np.minimum(np.array([corner, corner + self.crop]) * image.size / scaled, image.size)
        image = image.resize((self.crop, self.crop), Image.Resampling.BILINEAR, tuple(box.ravel().tolist()))
        return np.asarray((image if rng is None else self._vary(image, rng)).convert("RGB"))

    def _vary(self, image: Image.Image, rng: np.random.Generator) -> Image.Image:
        if self.flip and rng.random() < 0.5:
            image = ImageOps.mirror(image)
        if self.rotation:
            image = image.rotate(rng.uniform(-self.rotation, self.rotation), Image.Resampling.BILINEAR)
        enhancers = ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Sharpness
        for enhancer, amount in zip(enhancers, (self.brightness, self.contrast, self.sharpness), strict=True):
            if amount:
                image = enhancer(image).enhance(rng.uniform(1 - amount, 1 + amount))
        return image


class ImageSource(Source):
    def __init__(self, name: str, selection: Selection, framing: Framing) -> None:
        self.name, self.images, self.rows, self.framing = name, selection.images, selection.rows, framing
        self.labels = self.images.labels[self.rows]

    def __len__(self) -> int:
        return len(self.rows)

    def counts(self) -> Int[np.ndarray, "n tasks 2"]:
        """Return the negative and the positive judgements of each image. An uncertain label is neither."""
        if self.images.votes is not None:
            return self.images.votes[self.rows, None]
        return np.stack([self.labels == NEGATIVE, self.labels == POSITIVE], axis=-1).astype(int)

    def fingerprint(self) -> str:
        parts = self.images.checksums[self.rows].astype("<u4"), self.labels.astype("<i1"), self.counts().astype("<i4")
        return (
            f"{len(self)} images with checksum {hashlib.sha256(b''.join(x.tobytes() for x in parts)).hexdigest()[:12]}"
        )

    def example(self, index: int, rng: np.random.Generator | None) -> Example:
        """`weight` is the number of votes that `labels` stands for, as their mean."""
        labels, weight = self.labels[index].astype(np.float32), 1
        if self.images.votes is not None:
            negative, positive = self.images.votes[self.rows[index]]
            if rng is None:
                labels[0], weight = positive / (negative + positive), negative + positive
            else:
                labels[0] = rng.integers(negative + positive) < positive
        image = self.framing(self.images.image(self.rows[index]), rng)
        return {"image": image, "labels": labels, "weight": np.array(weight, np.float32)}
