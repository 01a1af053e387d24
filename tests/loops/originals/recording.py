"""Runs one loop from seeded weights, and again from nudged ones, which shows how far rounding can move its numbers."""

import json
from unittest import mock

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tests.loops.batches import UPDATES
from tests.parity.weights import state_dict

NUDGE, CONTROLS = 1e-6, 4
_CHANGED_SAMPLES, _OTHER_SAMPLES = 24, 4


class Run:
    """What one run of a loop did. Each backward pass adds a loss, and each optimiser step a learning rate."""

    def __init__(self, folder, control):
        self._folder, self._control, self.losses, self.rates = folder, control, [], []

    def start(self, tensors, scale=None):
        """Fill a network's tensors with the case's weights. The loop must update them in place."""
        self._tensors = {x: tensors[x] for x in tensors if not x.endswith(("num_batches_tracked", "pos_enc.pe"))}
        manifest = {"seed": 0, "scale": scale or {}, "tensors": {x: [*self._tensors[x].shape] for x in self._tensors}}
        (self._folder / "manifest.json").write_text(json.dumps(manifest, separators=(",", ":")) + "\n")
        rng, nudge = np.random.RandomState(self._control), NUDGE if self._control else 0
        self._first = {
            name: (x * (1 + nudge * rng.standard_normal(x.shape))).astype(np.float32)
            for name, x in state_dict(self._folder).items()
        }
        for name, tensor in self._tensors.items():
            tensor.copy_(torch.from_numpy(self._first[name]))

    def changes(self):
        return [(tensor.numpy() - self._first[name]).ravel() for name, tensor in self._tensors.items()]


def record(loop, folder):
    """Write a case. Only a sample of each tensor is kept, at the flat `positions` in all tensors joined."""
    folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    runs = [_run(loop, Run(folder, control)) for control in range(1 + CONTROLS)]
    positions = _sample_positions(runs[0].changes())
    changes = np.array([np.concatenate(run.changes())[positions] for run in runs], np.float32)
    losses = np.array([np.reshape(run.losses, (UPDATES, -1)).sum(1) for run in runs])
    spread, loss_spread = (abs(x[1:] - x[0]).max(0) for x in (changes, losses))
    np.savez_compressed(
        folder / "case.npz",
        losses=losses[0],
        loss_spread=loss_spread,
        learning_rates=np.reshape(runs[0].rates, (UPDATES, -1))[:, 0],
        positions=positions,
        changes=changes[0],
        spread=spread,
    )
    strayed = np.median(spread[changes[0] != 0] / abs(changes[0][changes[0] != 0]))
    return f"nudging moved a loss by up to {loss_spread.max():.1e}, and the median change by {strayed:.1e} of itself"


def _run(loop, run):
    def backward(loss, original=torch.Tensor.backward):
        run.losses.append(loss.item())
        original(loss)

    with (
        register_optimizer_step_pre_hook(lambda optimizer, *_: run.rates.append(optimizer.param_groups[0]["lr"])),
        mock.patch.object(torch.Tensor, "backward", backward),
    ):
        loop(run)
    return run


def _sample_positions(changes):
    """Favour the entries that changed, since most rows of an embedding may not have."""
    rng, positions, offset = np.random.RandomState(0), [], 0
    for change in changes:
        changed = rng.permutation(np.flatnonzero(change))[:_CHANGED_SAMPLES]
        positions.append(offset + np.union1d(changed, rng.randint(len(change), size=_OTHER_SAMPLES)))
        offset += len(change)
    return np.concatenate(positions).astype(np.int32)
