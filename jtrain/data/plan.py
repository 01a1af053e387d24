"""Which examples make up each batch."""

import numpy as np
from jaxtyping import Int

Indices = Int[np.ndarray, " rows"]


class TrainingPlan:
    """The examples of every step, as a function of the seed and the step. An epoch visits each example once."""

    def __init__(self, buckets: Int[np.ndarray, " n"], batch_size: int, seed: int) -> None:
        self._members = _members(buckets)
        self._batch_counts = [-(-len(members) // batch_size) for members in self._members]
        self._seed = seed
        self._epochs: dict[int, list[Indices]] = {}
        self.steps_per_epoch = sum(self._batch_counts)

    def __getitem__(self, step: int) -> Indices:
        epoch, position = divmod(step, self.steps_per_epoch)
        known = self._epochs
        if epoch not in known:
            # Replaced whole, not changed in place: prefetching threads read it on both sides of an epoch's end.
            known = self._epochs = {e: known[e] for e in known if abs(e - epoch) == 1} | {epoch: self._shuffle(epoch)}
        return known[epoch][position]

    def _shuffle(self, epoch: int) -> list[Indices]:
        rng = np.random.default_rng([self._seed, epoch])
        # A bucket's shortfall is spread over its batches, so that no update rests on a few leftover examples.
        batches = [
            batch
            for members, count in zip(self._members, self._batch_counts, strict=True)
            for batch in np.array_split(rng.permutation(members), count)
        ]
        return [batches[index] for index in rng.permutation(len(batches))]


def plan_single_pass(buckets: Int[np.ndarray, " n"], batch_size: int, limit: int | None = None) -> list[Indices]:
    """Batch every example once, or else `limit` of them, spread evenly through the data."""
    total = len(buckets)
    chosen = np.arange(total) if limit is None or limit >= total else np.arange(limit) * total // limit
    return [
        chosen[members[start : start + batch_size]]
        for members in _members(buckets[chosen])
        for start in range(0, len(members), batch_size)
    ]


def _members(buckets: Int[np.ndarray, " n"]) -> list[Indices]:
    return [np.flatnonzero(buckets == bucket) for bucket in np.unique(buckets)]
