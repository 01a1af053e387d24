"""Text2Scene on BERT, with its two optimisers. That variant's networks were not found, so this trains the peer."""

import numpy as np
import torch

from benchmarks.peers.layout_train import Text2Scene
from tests.loops import batches
from tests.loops.originals.checkouts import narrowed

_RATIOS = [*(1 / number for number in range(9, 1, -1)), *range(1, 10)]


def text2scene(run):
    with narrowed({128: 4, 256: 6, 256 + 8: 6 + 8}):
        model = Text2Scene(batches.BERT, batches.CLASSES, 8, batches.CELLS).eval()  # It has dropout, and no BatchNorm.
    # Larger outputs give a gradient that is clipped.
    run.start(model.state_dict(), scale={"what_decoder.decoder.2.weight": 8, "where_decoder.decoder.6.weight": 8})
    bert = [*model.text_encoder.parameters()]
    rest = [weight for name, weight in model.named_parameters() if not name.startswith("text_encoder.")]
    optimizers = torch.optim.Adam(rest, 5e-5), torch.optim.AdamW(bert, 2e-5, eps=1e-6, weight_decay=0)
    # An epoch is two updates here, and the rate falls every third.
    schedulers = [
        torch.optim.lr_scheduler.StepLR(optimizers[0], 3 * 2, 0.8),
        torch.optim.lr_scheduler.LambdaLR(optimizers[1], _warm_up_and_decay),
    ]
    for batch in batches.draw(batches.scenes):
        model.zero_grad()
        for index in range(parts := batches.LAYOUT_ACCUMULATE):
            tokens, rows = (batch[name][index::parts] for name in ("tokens", "rows"))
            canvases = torch.tensor(np.array([*map(_canvases, rows)]))
            (model(torch.tensor(tokens), canvases, torch.tensor(rows)) / parts).backward()
        # A deliberate difference: the original does not clip BERT's gradient.
        for weights, optimizer, scheduler in zip((rest, bert), optimizers, schedulers, strict=True):
            torch.nn.utils.clip_grad_norm_(weights, 5)
            optimizer.step()
            scheduler.step()


def _warm_up_and_decay(update):
    """Two deliberate differences: the original's length counts examples, and its first update has a rate of 0."""
    return min((update + 1) / batches.WARMUP, 1, (batches.UPDATES - update) / (batches.UPDATES - batches.WARMUP))


def _canvases(rows):
    """Return what each step sees: the objects before it, with a channel for each class."""
    side = batches.CANVAS
    canvases = np.zeros((len(rows), batches.CLASSES, side, side), np.float32)
    for step, (kind, cell, scale, ratio) in enumerate(rows[rows[:, 0] > batches.END]):
        y, x = np.linspace(0.001, 0.999, batches.CELLS)[[*divmod(cell, batches.CELLS)]]
        size, stretch = np.linspace(0.001, 0.999, 17)[scale], _RATIOS[ratio] ** 0.5
        spans = [
            slice(int(max(0, (centre - half) * side + 1)), int(min(side - 1, (centre + half) * side)) + 1)
            for centre, half in ((y, min(size / stretch, 1) / 2), (x, min(size * stretch, 1) / 2))
        ]
        canvases[step + 1 :, kind, *spans] = 1
    return canvases


LOOPS = {"text2scene": text2scene}
