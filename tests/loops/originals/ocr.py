"""VietOCR's own `Trainer.step` at three commits. All train today's networks, whose weights jtrain can import."""

import functools
from unittest import mock

import numpy as np
import torch
import yaml

from tests.loops import batches
from tests.loops.originals.checkouts import checkout, narrowed

CURRENT, BY_STEPS, BY_EPOCHS = "fe8c3a7", "0af8c61", "56aeb2d"
_HEADS = {
    "transformer": {"d_model": 16, "nhead": 2, "num_encoder_layers": 2, "num_decoder_layers": 2}
    | {"dim_feedforward": 24, "max_seq_length": 64, "pos_dropout": 0, "trans_dropout": 0},
    "seq2seq": {"encoder_hidden": 12, "decoder_hidden": 20, "img_channel": 16, "decoder_embedded": 8, "dropout": 0},
}


def train(commit, head, run):
    model, vocabulary, config = _build(head)
    run.start(model.state_dict())
    with checkout("vietocr", commit) as root:
        from vietocr.model import trainer as module

        # The rates are a tenth of the original's, at which its path is chaotic.
        if commit == CURRENT:
            config["optimizer"]["max_lr"] /= 10
        else:
            file = "config/base.yml" if commit == BY_STEPS else "config/vgg-transformer.yml"
            config = yaml.safe_load((root / file).read_text("utf-8"))
            # Here d_model enters only the rate, whose peak is a constant over the root of d_model times the warm-up.
            config["transformer"]["d_model"] *= 10**2 * config["optimizer"]["n_warmup_steps"] / batches.WARMUP
            config["optimizer"]["n_warmup_steps"] = batches.WARMUP
        config["device"] = "cpu"
        config["trainer"] |= {"iters": batches.UPDATES, "log": None}
        module.build_model, module.DataGen = lambda _: (model, vocabulary), mock.Mock()
        module.Trainer.data_gen = mock.Mock()
        trainer = module.Trainer(config, pretrained=False)
        trainer.criterion = functools.partial(_mean_over_tokens, trainer.criterion)
        for batch in batches.draw(batches.lines):
            trainer.step(_collate(batch))


def _mean_over_tokens(criterion, logits, targets):
    """A deliberate difference: VietOCR divides by the padded size, and jtrain by the number of real tokens."""
    return criterion(logits, targets) * len(targets) / targets.count_nonzero()


def _build(head):
    with checkout("vietocr", CURRENT) as root, narrowed({64: 4, 128: 4, 256: 8, 512: 8}):
        from vietocr.model.transformerocr import VietOCR
        from vietocr.model.vocab import Vocab

        base, own = (yaml.safe_load((root / f"config/{x}.yml").read_text("utf-8")) for x in ("base", f"vgg-{head}"))
        config, vocabulary = base | own, Vocab(batches.CHARACTERS)
        backbone = config["cnn"] | {"hidden": 16, "pretrained": False, "dropout": 0}
        return VietOCR(len(vocabulary), "vgg11_bn", backbone, _HEADS[head], head), vocabulary, config


def _collate(batch):
    targets = np.pad(batch["targets"], ((0, 0), (0, 1)))
    return {
        "img": torch.tensor(batch["image"]).permute(0, 3, 1, 2) / 255,
        "tgt_input": torch.tensor(batches.after_start(batch["targets"]).T),
        "tgt_output": torch.tensor(targets),
        "tgt_padding_mask": torch.tensor(targets == batches.PAD),
        "filenames": [],
    }


LOOPS = {
    "vietocr_by_steps": functools.partial(train, BY_STEPS, "transformer"),
    "vietocr_by_epochs": functools.partial(train, BY_EPOCHS, "transformer"),
    "vietocr_current": functools.partial(train, CURRENT, "seq2seq"),
}
