"""Translates VietOCR's YAML configs. A key that a file leaves out takes its value in VietOCR's base config.

Throughout, `theirs` is the file's content and `ours` is jtrain's keys, both flat with dotted names.
"""

import logging
import os
from collections.abc import Mapping
from typing import Any

from flax import traverse_util
from ml_collections import ConfigDict

from jtrain.config.loading import get_config, resolve_config
from jtrain.data.formats.text import resolve_path
from jtrain.errors import InputError, nearest
from jtrain.recipes.ocr.data.formats.records import LMDB_FILE

logger = logging.getLogger(__name__)

_SECTIONS = {
    "vocab",
    "backbone",
    "seq_modeling",
    "cnn",
    "transformer",
    "trainer",
    "predictor",
    "aug",
    "pretrain",
    "dataset",
}
_IMAGENET_VGG = "timm/vgg19_bn.tv_in1k"
"""timm's copy of the weights that VietOCR gets from torchvision."""
_DATA_KEYS = ("data.train", "data.valid", "data.test")
_RENAMED_KEYS = {
    "vocab": "data.vocabulary",
    "cnn.hidden": "model.features",
    "transformer.d_model": "model.features",
    "transformer.img_channel": "model.features",
    "transformer.nhead": "model.heads",
    "transformer.num_encoder_layers": "model.encoder_layers",
    "transformer.num_decoder_layers": "model.decoder_layers",
    "transformer.dim_feedforward": "model.feedforward",
    "transformer.pos_dropout": "model.input_dropout",
    "transformer.trans_dropout": "model.dropout",
    "transformer.encoder_hidden": "model.encoder_hidden",
    "transformer.decoder_hidden": "model.decoder_hidden",
    "transformer.decoder_embedded": "model.embedding",
    "transformer.dropout": "model.dropout",
    "cnn.dropout": "model.encoder_dropout",
    "optimizer.max_lr": "optimizer.learning_rate",
    "optimizer.pct_start": "optimizer.peak_at",
    "trainer.batch_size": "batch_size",
    "trainer.iters": "steps",
    "trainer.epochs": "epochs",
    "trainer.print_every": "log_every",
    "trainer.valid_every": "eval_every",
    "trainer.metrics": "eval_examples",
    "dataset.image_height": "data.height",
    "dataset.image_min_width": "data.min_width",
    "dataset.image_max_width": "data.max_width",
    "dataloader.num_workers": "data.workers",
    "aug.image_aug": "augment.vietocr",
}
_CHOICES: dict[str, tuple[str, dict[Any, Any]]] = {
    "backbone": ("model.backbone", {"vgg19_bn": "vgg", "resnet50": "resnet"}),
    "seq_modeling": ("model.head", {"transformer": "transformer", "seq2seq": "seq2seq"}),
    "aug.masked_language_model": ("loss.input_noise", {True: 0.05, False: 0.0}),
    "predictor.beamsearch": ("decode.beam", {True: 4, False: 1}),
}
# These need more than a new name, and each has a function below.
_SPECIAL_KEYS = (
    *("cnn.ss", "cnn.ks", "cnn.pretrained", "optimizer.init_lr", "optimizer.n_warmup_steps", "pretrain"),
    *("dataset.name", "dataset.data_root", "dataset.train_annotation", "dataset.valid_annotation"),
)
# The run folder takes the place of the output files, JAX finds the devices, and the loader's settings change no result.
_IGNORED_KEYS = (
    *("device", "quiet", "weights", "project", "transformer.max_seq_length"),
    *("trainer.export", "trainer.checkpoint", "trainer.log", "trainer.visualize_every"),
    *("dataloader.pin_memory", "dataloader.prefetch_factor", "dataloader.persistent_workers"),
)


def translate(file: str, content: Mapping[str, Any], overrides: Mapping[str, Any]) -> ConfigDict | None:
    """Return the equivalent config, or None if the file is not VietOCR's. The caller applies `overrides` later."""
    if not _SECTIONS & content.keys():
        return None
    flat = traverse_util.flatten_dict(dict(content), is_leaf=lambda path, _: path in (("pretrain",), ("weights",)))
    theirs = {".".join(map(str, path)): value for path, value in flat.items()}
    base = get_config("ocr_vietocr_seq2seq")
    ours = {"model.head": "transformer", "optimizer.learning_rate": 3e-4} | _read_choices(file, theirs)
    ours |= _read_plain_keys(file, theirs, base) | _read_paths(file, theirs, overrides)
    _refuse_unknown(file, theirs)
    if ours.get("model.backbone") != "resnet":
        ours |= _read_pools(file, theirs, base.model.pools)
        if theirs.get("cnn.pretrained"):
            ours["model.pretrained"] = _IMAGENET_VGG
    # This is checked when a run starts, since importing, previewing and resuming need no such weights.
    if "init_from" not in ours and theirs.get("pretrain"):
        ours["model.needs_pretrained"] = True
    try:
        config = get_config(base, ours)
        return _with_noam(config, theirs) if "optimizer.init_lr" in theirs else config
    except InputError as error:
        raise InputError(f"{file}: {error}") from None


def _read_choices(file: str, theirs: Mapping[str, Any]) -> dict[str, Any]:
    ours = {}
    for key, (our_key, choices) in _CHOICES.items():
        if key in theirs:
            if not isinstance(theirs[key], str | bool) or theirs[key] not in choices:
                raise InputError(f"{file}: {key} is {theirs[key]!r}, but must be {' or '.join(map(str, choices))}.")
            ours[our_key] = choices[theirs[key]]
    return ours


def _read_plain_keys(file: str, theirs: Mapping[str, Any], base: ConfigDict) -> dict[str, Any]:
    ours: dict[str, Any] = {}
    sources: dict[str, str] = {}
    for key, our_key in _RENAMED_KEYS.items():
        if key not in theirs:
            continue
        try:
            value = resolve_config(base, {our_key: theirs[key]}).values[our_key]
        except InputError as error:
            raise InputError(f"{file}: {str(error).replace(our_key, key, 1)}") from None
        if ours.setdefault(our_key, value) != value:
            raise InputError(f"{file}: {sources[our_key]} and {key} must be equal.")
        sources[our_key] = key
    return ours


def _read_pools(file: str, theirs: Mapping[str, Any], default: list[list[int]]) -> dict[str, Any]:
    strides = theirs.get("cnn.ss", default)
    if theirs.get("cnn.ks", strides) != strides:
        raise InputError(f"{file}: cnn.ks and cnn.ss must be equal, since jtrain's VGG pools without overlap.")
    return {"model.pools": strides}


def _with_noam(config: ConfigDict, theirs: Mapping[str, Any]) -> ConfigDict:
    """Use Adam and the Noam schedule. Only VietOCR's older trainer has `init_lr`, which is that schedule's factor."""
    if "optimizer.max_lr" in theirs:
        raise InputError("optimizer has both max_lr (one-cycle) and init_lr (Noam). Remove one.")
    config.optimizer = get_config("ocr_vietocr").optimizer
    warmup = theirs.get("optimizer.n_warmup_steps", config.optimizer.warmup_steps)
    config = get_config(
        config, {"optimizer.learning_rate": theirs["optimizer.init_lr"], "optimizer.warmup_steps": warmup}
    )
    config.optimizer.learning_rate /= (config.model.features * max(config.optimizer.warmup_steps, 1)) ** 0.5
    return config


def _read_paths(file: str, theirs: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Find the data. As in VietOCR, paths and its LMDB copies are relative to the working directory."""
    ours = {}
    root = str(overrides.get("data.root") or resolve_path(str(theirs.get("dataset.data_root") or "."), ""))
    for split in ("train", "valid"):
        if not (name := theirs.get(f"dataset.{split}_annotation")) or f"data.{split}" in overrides:
            continue
        annotation, copy = resolve_path(str(name), root), f"{split}_{theirs.get('dataset.name', 'data')}"
        if not os.path.exists(annotation) and os.path.isfile(os.path.join(copy, LMDB_FILE)):
            logger.info("%s: %s is not there, so the LMDB copy %s is read.", file, annotation, copy)
            annotation = copy
        elif os.path.dirname(str(name)):
            if other := next((key for key in _DATA_KEYS if overrides.get(key)), None):
                logger.warning("%s: the paths in %s also start from %s, unless you set data.root.", file, other, root)
            ours["data.root"] = root
        ours[f"data.{split}"] = annotation
    if isinstance(pretrain := theirs.get("pretrain"), str) and pretrain and "://" not in pretrain:
        ours["init_from"] = pretrain
    return ours


def _refuse_unknown(file: str, theirs: Mapping[str, Any]) -> None:
    known = (*_RENAMED_KEYS, *_CHOICES, *_SPECIAL_KEYS, *_IGNORED_KEYS)
    unknown = [key for key, value in theirs.items() if key not in known and value is not None]
    if unknown:
        lines = "".join(f"  {key}; the nearest that it reads is {nearest(key, known)}\n" for key in unknown)
        raise InputError(f"{file} has keys that jtrain does not know:\n{lines}Correct them, or delete them.")
