"""Reading the planned batches from a source."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jtrain.data.pipeline.plan import Indices, TrainingPlan
from jtrain.data.source import Example, Source
from jtrain.data.splits import SplitSource
from jtrain.errors import InputError

HostBatch = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class BatchReader:
    """A function from a step to this host's rows of that step's batch.

    `share` is the range of rows that this host reads. A `seed` turns augmentation on: each example gets a random
    generator derived from the seed, the step and its index. Batches gain the fields `index` and `mask`.
    """

    source: Source
    plan: TrainingPlan | Sequence[Indices]
    share: range
    seed: int | None = None

    def __call__(self, step: int) -> HostBatch:
        indices = self.plan[step]
        local = indices[self.share.start : self.share.stop]
        # A host whose rows are all padding still reads one example, to get the bucket's shapes.
        chosen = (local if len(local) else indices[:1]).tolist()
        rngs = [None if self.seed is None else np.random.default_rng([self.seed, step, index, 1]) for index in chosen]
        source = self.source
        read = source.examples(chosen, rngs) if isinstance(source, SplitSource) else map(source.example, chosen, rngs)
        examples = [x | {"index": np.array(index, np.int32)} for index, x in zip(chosen, read, strict=True)]
        return stack(examples, len(self.share), real=len(local))


def stack(examples: Sequence[Example], rows: int, real: int) -> HostBatch:
    """Stack examples into a batch of `rows` rows, with a `mask` field that is True for the first `real`.

    The padding rows repeat the first example. Zeros could make a loss NaN, and multiplying by the mask would not remove
    that.
    """
    shapes = [{name: list(np.shape(x)) for name, x in example.items()} for example in examples]
    if other := next((shape for shape in shapes if shape != shapes[0]), None):
        raise InputError(
            f"One batch has an example of {shapes[0]} and another of {other}. "
            "Pad them to the same shapes in Source.example, or give them different buckets in Source.buckets."
        )
    padded = [*examples, *[examples[0]] * (rows - len(examples))]
    return {name: np.stack([example[name] for example in padded]) for name in examples[0]} | {
        "mask": np.arange(rows) < real
    }
