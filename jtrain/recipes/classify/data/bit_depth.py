"""Finding one depth for the 16-bit images of a data set, so that a dim image stays dimmer than a bright one."""

import logging

import numpy as np

from jtrain.data import cache
from jtrain.data.dataset import Rows
from jtrain.data.formats import images
from jtrain.data.splits import Split
from jtrain.recipes.classify.data.dataset import LabelledImages

logger = logging.getLogger(__name__)

_SAMPLE = 100
_IMAGES_PER_OUTLIER = 20
_SUSPECT_BITS = 4
"""An image that uses so many bits fewer than the others has 16 shades left, or fewer."""


def fit_bit_depth(split: Split[LabelledImages], cache_gb: float) -> int | None:
    """Return the depth that holds nearly all of a sample of the images, or None if none of them has one to measure."""
    dataset = split.dataset
    # Choosing by content makes the sample the same for the files, in any order, and for their pack.
    rows = split.rows[dataset.input_digests(split.rows).argsort()[:_SAMPLE]]
    name = f"bit depths {cache.digest(dataset.input_digests(rows))}"
    depths = cache.cached(name, lambda: {"depths": _measure(dataset, rows)}, limit_gb=cache_gb)["depths"]
    measured = np.sort(depths[depths > 0])
    if not len(measured):
        return None
    outliers = len(measured) // _IMAGES_PER_OUTLIER
    bits = int(measured[-1 - outliers])
    logger.info("16-bit images are read at the depth that the training images have, %d bits.", bits)
    dark = rows[(depths > 0) & (depths <= bits - _SUSPECT_BITS)]
    if len(dark):
        logger.warning(
            "%d of the %d images that were measured are nearly black at %d bits, such as %s. If the images differ in "
            "depth, pass --config.data.bit_depth=0 to read each at its own.",
            *(len(dark), len(measured), bits, dataset.place(dark[0])),
        )
    return bits


def _measure(dataset: LabelledImages, rows: Rows) -> np.ndarray:
    return np.array([images.measure_depth(dataset.content(row)) or 0 for row in rows.tolist()])
