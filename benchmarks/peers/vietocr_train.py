"""Runs in the peer's environment: one update of the vietocr package's own model for each line on stdin."""

import importlib.metadata
import json
import sys

import torch
from vietocr.model.transformerocr import VietOCR
from vietocr.optim.labelsmoothingloss import LabelSmoothingLoss
from vietocr.optim.optim import ScheduledOptim


def main() -> None:
    settings = json.loads(sys.argv[1])
    keys, device = settings["model"], settings["device"]
    backbone = {"pretrained": False, "ss": keys["pools"], "ks": keys["pools"], "hidden": keys["features"]}
    transformer = {
        "d_model": keys["features"],
        "nhead": keys["heads"],
        "num_encoder_layers": keys["encoder_layers"],
        "num_decoder_layers": keys["decoder_layers"],
        "dim_feedforward": keys["feedforward"],
        "max_seq_length": 1024,
        "pos_dropout": keys["dropout"],
        "trans_dropout": keys["dropout"],
    }
    model = VietOCR(settings["tokens"], "vgg19_bn", backbone, transformer).to(device).train()
    criterion = LabelSmoothingLoss(settings["tokens"], padding_idx=0, smoothing=0.1)
    adam = torch.optim.Adam(model.parameters(), betas=(0.9, 0.98), eps=1e-9)
    optimizer = ScheduledOptim(adam, keys["features"], init_lr=0.1, n_warmup_steps=4000)
    host_images, host_targets = torch.rand(settings["image_shape"]), torch.tensor(settings["targets"])
    about = {
        "name": f"vietocr {importlib.metadata.version('vietocr')} with torch {torch.__version__} on {device}",
        "weights": sum(weight.numel() for weight in model.parameters()),
    }
    for _ in sys.stdin:
        images, targets = host_images.to(device), host_targets.to(device)
        previous = torch.nn.functional.pad(targets[:, :-1], (1, 0), value=1)
        loss = criterion(model(images, previous.T, targets == 0).flatten(0, 1), targets.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(json.dumps(about | {"loss": loss.item()}), flush=True)


if __name__ == "__main__":
    main()
