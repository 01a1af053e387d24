"""AudioCaption's own networks, losses, schedules and configs. Its runners would need Ignite and a data set."""

import types
from unittest import mock

import numpy as np
import torch
import yaml
from pycocoevalcap.cider.cider import Cider
from torch.optim.lr_scheduler import LRScheduler

from tests.loops import batches
from tests.loops.originals.checkouts import checkout, narrowed

ORIGINAL = "AudioCaption", "0d383c5"
TOKENS = ["<pad>", "<start>", "<end>", "<unk>", *batches.WORDS]


def cross_entropy(run):
    with checkout(*ORIGINAL) as root:
        from utils import train_util

        config, model, optimizer = _build(run, root / "config/clotho_xe.yaml")
        criterion = train_util.LabelSmoothingLoss(len(TOKENS), config["smoothing"])
        scheduler = _decay_to_the_final_rate(optimizer, config["scheduler_args"])
        for batch in batches.draw(batches.clips):
            train_util.update_ss_ratio(None, config | {"epochs": 1}, batches.UPDATES)
            captions = torch.tensor(batches.after_start(batch["targets"]))
            is_token = captions != batches.PAD
            with mock.patch("random.random", side_effect=batch["coins"][1:].tolist()):
                output = model(*_audio(batch), captions, is_token.sum(1), ss_ratio=config["ss_args"]["ss_ratio"])
            optimizer.zero_grad()
            criterion(output["logits"][is_token[:, 1:]], captions[:, 1:][is_token[:, 1:]]).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), config["max_grad_norm"])
            optimizer.step()
            scheduler.step()


def _decay_to_the_final_rate(optimizer, arguments):
    """A deliberate difference: jtrain's decay lasts the updates after the warm-up, and so ends at the final rate.

    The original's lasts as many as the whole run has, and begins one update sooner.
    """
    from utils.lr_scheduler import ExponentialDecayScheduler

    class Scheduler(ExponentialDecayScheduler):
        def get_lr(self):
            with mock.patch.object(self, "_step_count", self._step_count - (self._step_count > self.warmup_iters)):
                return super().get_lr()

    construct = LRScheduler.__init__  # It has lost its argument `verbose`.
    with mock.patch.object(LRScheduler, "__init__", lambda *given: construct(*given[:3])):
        return Scheduler(optimizer, batches.UPDATES - batches.WARMUP, **arguments | {"warmup_iters": batches.WARMUP})


def self_critical(run):
    with checkout(*ORIGINAL) as root:
        from models import ScstWrapper

        _, model, optimizer = _build(run, root / "config/dcase2021_scst.yaml")
        wrapper, vocabulary = ScstWrapper(model), types.SimpleNamespace(idx2word=TOKENS)
        for batch in batches.draw(batches.clips):
            texts = [[" ".join(TOKENS[x] for x in ids if x) for ids in clip] for clip in batch["references"]]
            samples = torch.tensor(np.where(batch["sampled"] == batches.PAD, batches.END, batch["sampled"]))
            with mock.patch("torch.multinomial", side_effect=[column.clone() for column in samples.split(1, 1)]):
                inputs = *_audio(batch), range(len(texts)), texts, vocabulary
                output = wrapper(*inputs, max_length=samples.shape[1], scorer=Cider())
            optimizer.zero_grad()
            output["loss"].backward()
            optimizer.step()


def _build(run, file):
    import models

    config = yaml.safe_load(file.read_text())
    with narrowed({64: 4, 128: 4, 256: 8, 512: 8}):
        encoder = getattr(models, config["encodermodel"])(16, 8)
    sizes = config["decodermodel_args"] | {"embed_size": 10, "hidden_size": 12, "dropout": 0}
    model = getattr(models, config["model"])(encoder, getattr(models, config["decodermodel"])(len(TOKENS), 8, **sizes))
    for layer in encoder.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0
    # The loop overwrites the words that the embedding has read. On a GPU, the embedding gets a copy.
    model.decoder.word_embeddings.register_forward_pre_hook(lambda _, inputs: inputs[0].clone())
    run.start(model.state_dict())
    return config, model, getattr(torch.optim, config["optimizer"])(model.parameters(), **config["optimizer_args"])


def _audio(batch):
    return torch.tensor(batch["frames"]), torch.tensor(batch["length"])


LOOPS = {"caption_cross_entropy": cross_entropy, "caption_self_critical": self_critical}
