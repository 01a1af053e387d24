"""MoCo-CXR's and hypetrain's own models, losses, optimisers and defaults. Their scripts would need their data sets."""

import functools
import types
from unittest import mock

import torch
import torchvision

from tests.loops import batches
from tests.loops.originals.checkouts import checkout

MOCO_CXR = "MoCo-CXR", "d433aca", "chexpert_supervised/chexpert-model"


def chexpert(run, **options):
    with checkout(*MOCO_CXR):
        from constants import IMAGENET_MEAN, IMAGENET_STD
        from eval import Evaluator

        model = _densenet(range(14), types.SimpleNamespace(model="DenseNet121", pretrained=0, model_uncertainty=0))
        criterion = Evaluator().get_loss_fn("cross_entropy", False, mask_uncertain=True, device="cpu")
        normalise = torchvision.transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)
        _train(run, model, lambda x, y: criterion(model(normalise(x))[0], y), batches.findings, options)


def raters(run):
    with checkout("hypetrain_deep", "1c04f1f"):
        from eval import Evaluator

        model, criterion = _densenet(types.SimpleNamespace(pretrained=0)), Evaluator().get_loss_fn("cross_entropy")
        _train(run, model, lambda x, y: criterion(model(x), y), batches.votes, {})


def _densenet(*arguments):
    from models import DenseNet121

    with mock.patch("torchvision.models.densenet121", lambda **_: torchvision.models.DenseNet(4, num_init_features=8)):
        return DenseNet121(*arguments)


def _train(run, model, loss_of, make_batch, options):
    from args import TrainArgParser
    from optim import Optimizer

    run.start(model.state_dict())
    parser = TrainArgParser()
    defaults = {x.dest.removeprefix("optim_args."): x.default for x in parser.parser._actions}
    settings = types.SimpleNamespace(**defaults | {"start_epoch": 1} | options)
    settings.lr /= 100  # At the original's rate, nudged runs stray by 14%.
    optimizer = Optimizer(model.parameters(), settings, 8, 64, 64, 64, 8 * batches.UPDATES)
    for batch in batches.draw(make_batch):
        optimizer.zero_grad()
        loss_of(torch.tensor(batch["image"]).permute(0, 3, 1, 2) / 255, torch.tensor(batch["labels"])).backward()
        optimizer.step()


LOOPS = {
    "chexpert": chexpert,
    "chexpert_sgd": functools.partial(chexpert, optimizer="sgd", lr=0.001, weight_decay=0.1),
    "raters": raters,
}
