"""joelnet's own `train`, which is written in NumPy."""

import torch

from tests.loops import batches
from tests.loops.originals.checkouts import checkout


def fizzbuzz(run):
    with checkout("joelnet", "65cbc3f"):
        from joelnet import data, layers, loss, nn, optim, train

        class RecordedLoss(loss.MSE):
            def loss(self, predicted, actual):
                run.losses.append(super().loss(predicted, actual))
                run.rates.append(optimizer.lr)
                return run.losses[-1]

        linears, optimizer = [layers.Linear(10, 50), layers.Linear(50, 4)], optim.SGD(lr=0.001)
        run.start(
            {
                f"params/Dense_{index}/{ours}": torch.from_numpy(layer.params[theirs])
                for index, layer in enumerate(linears)
                for theirs, ours in (("w", "kernel"), ("b", "bias"))
            }
        )
        given = [data.Batch(x["x"][x["mask"]], x["y"][x["mask"]]) for x in batches.draw(batches.table)]
        network = nn.NeuralNet([linears[0], layers.Tanh(), linears[1]])
        train.train(network, None, None, 1, lambda *_: given, RecordedLoss(), optimizer)


LOOPS = {"fizzbuzz": fizzbuzz}
