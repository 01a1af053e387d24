"""Which examples make up each batch."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Int

from jtrain.data.buckets import round_up

Indices = Int[np.ndarray, " rows"]

_FEW_ROWS = 8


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


def plan_prediction(buckets: Int[np.ndarray, " n"], batch_size: int) -> Iterator[tuple[Indices, int]]:
    """Yield every example once, in batches, each with the rows to pad it to.

    A few examples should not cost a whole batch, nor should every count cost a compilation, so there are three sizes.
    """
    for indices in plan_single_pass(buckets, batch_size):
        if len(indices) == 1:
            yield indices, 1
        elif round_up(len(indices), _FEW_ROWS) >= batch_size or len(indices) > 2 * _FEW_ROWS:
            yield indices, batch_size
        else:
            yield from ((indices[start : start + _FEW_ROWS], _FEW_ROWS) for start in range(0, len(indices), _FEW_ROWS))


def _members(buckets: Int[np.ndarray, " n"]) -> list[Indices]:
    return [np.flatnonzero(buckets == bucket) for bucket in np.unique(buckets)]
