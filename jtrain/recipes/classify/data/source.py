"""Turns a split of labelled images into examples."""

import logging
from collections.abc import Sequence

import numpy as np

from jtrain.data.formats.images import ImageRules
from jtrain.data.image_cache import Pixels
from jtrain.data.source import Example
from jtrain.data.splits import Split, SplitSource
from jtrain.recipes.classify.config import ClassifyConfig
from jtrain.recipes.classify.data.dataset import LabelledImages, find_name, task_key
from jtrain.recipes.classify.data.preprocess import CROP_ADVICE, choose_loader, is_mostly_cropped

logger = logging.getLogger(__name__)


class ImageSource(SplitSource[LabelledImages]):
    """Examples with an `image`, its `labels` and a `weight`.

    With raters, training draws one vote at random each time. Evaluation takes the mean of the votes as the label and
    their number as the weight, which gives the same loss as scoring each vote.

    With `augment.mixup`, a training example also has the `other_labels` of the image that is blended in, and that
    image's `share`. It is drawn from the whole split, so an example does not depend on its batch or its device.

    Creating a source warns of tasks that lack positives or negatives. The validation and test sources have
    `averaged_tasks`, the positions of the tasks that the mean metrics average over.
    """

    def __init__(self, split: Split[LabelledImages], config: ClassifyConfig, rules: ImageRules) -> None:
        super().__init__(split)
        self.config, names, totals = config, self.dataset.tasks.names, self.dataset.counts(self.rows).sum(0)
        self._whole = choose_loader(config, rules, training=True)
        self._centre = choose_loader(config, rules, training=False)
        if lacking := ", ".join(np.compress(~totals.all(1), names)):
            logger.warning("These lack positives or negatives in %s (-1 is uncertain): %s.", split.name, lacking)
        if len(long := self.rows[is_mostly_cropped(self.dataset.scan.sizes[self.rows])]):
            place = self.dataset.place(long[0])
            logger.warning("%d images are long and narrow, the first at %s. %s", len(long), place, CROP_ADVICE)
        if split.name == "train":
            logger.info("Positives in training: %s.", ", ".join(map("{} {:,}".format, names, totals[:, 1])))
        elif split.name != "dense":
            self.averaged_tasks = _averaged_tasks(config, names)

    def example(self, index: int, rng: np.random.Generator | None) -> Example:
        return self.read_batch([index], [rng])[0]

    def read_batch(self, indices: Sequence[int], rngs: Sequence[np.random.Generator | None]) -> list[Example]:
        examples = self._read(indices, rngs)
        alpha = self.config.augment.mixup
        training_rngs = [rng for rng in rngs if rng]
        if not (alpha and training_rngs):
            return examples
        others = self._read([int(rng.integers(len(self))) for rng in training_rngs], training_rngs)
        return list(map(_blend, examples, others, [rng.beta(alpha, alpha) for rng in training_rngs]))

    def _read(self, indices: Sequence[int], rngs: Sequence[np.random.Generator | None]) -> list[Example]:
        images = self.dataset.pixels(self.rows[list(indices)].tolist(), self._whole if rngs[0] else self._centre)
        return list(map(self._to_example, indices, images, rngs))

    def _to_example(self, index: int, image: Pixels, rng: np.random.Generator | None) -> Example:
        row = self.rows[index]
        labels, weight = self.dataset.labels[row].astype(np.float32), 1
        if self.dataset.votes is not None:
            positive, total = self.dataset.votes[row, 1], self.dataset.votes[row].sum()
            labels[0], weight = (rng.integers(total) < positive, 1) if rng else (positive / total, total)
        if rng:
            from jtrain.recipes.classify.data.augment import augment  # Only training needs OpenCV.

            image = augment(image, self.dataset.scan.sizes[row], self.config, rng)
        image = image if image.ndim == 3 else np.stack([image] * 3, axis=-1)
        return {"image": image, "labels": labels, "weight": np.array(weight, np.float32)}


def _blend(example: Example, other: Example, share: float) -> Example:
    """Apply mixup (Zhang et al., 2018). The labels stay apart, since one may be uncertain where the other is not."""
    import cv2

    share = min(share, 1 - share)  # The distribution is symmetric, and this leaves the example the larger part.
    image = cv2.addWeighted(example["image"], 1 - share, other["image"], share, 0)
    return example | {"image": image, "other_labels": other["labels"], "share": np.array(share, np.float32)}


def _averaged_tasks(config: ClassifyConfig, names: list[str]) -> list[int]:
    """Find `metrics.tasks` among the model's tasks. Those that `data.tasks` leaves out are dropped."""
    kept = [name for name in config.metrics.tasks if not config.data.tasks or task_key(name) in map(task_key, names)]
    if len(kept) < len(config.metrics.tasks):
        logger.warning("metrics.tasks is not within data.tasks, so the means are over %s.", ", ".join(kept) or "all")
    return [find_name(name, names, "For metrics.tasks, the model", "tasks") for name in kept or names]
