"""The original's checkpoints: their settings as config keys, and their weights under our names."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from jtrain.core.recipe import Assets, Weights
from jtrain.core.renaming import Renamer
from jtrain.data.vocabulary import Vocabulary
from jtrain.errors import InputError
from jtrain.recipes.clevr.defaults import BASELINES, draws_masks, has_engine, has_generator
from jtrain.recipes.clevr.programs import RESERVED_TOKENS, arity
from jtrain.recipes.clevr.tokens import read_vocabularies

_KEYS = {
    "model.text.embedding": ("wordvec_dim", "rnn_wordvec_dim"),
    "model.text.hidden": ("hidden_dim", "rnn_dim"),
    "model.text.layers": ("rnn_num_layers",),
    "model.text.dropout": ("rnn_dropout",),
    "features.shape": ("feature_dim", "cnn_feat_dim"),
    "model.engine.width": ("module_dim",),
    "model.engine.stem_layers": ("stem_num_layers",),
    "model.engine.stem_norm": ("stem_batchnorm",),
    "model.engine.residual": ("module_residual",),
    "model.baseline.blocks": ("cnn_num_res_blocks",),
    "model.baseline.width": ("cnn_res_block_dim",),
    "model.baseline.attention": ("stacked_attn_dim",),
    "model.baseline.rounds": ("num_stacked_attn",),
    "model.classifier.projection": ("classifier_proj_dim", "cnn_proj_dim"),
    "model.classifier.pool": ("classifier_downsample", "cnn_pooling"),
    "model.classifier.hidden": ("classifier_fc_layers", "fc_dims"),
    "model.classifier.norm": ("classifier_batchnorm", "fc_use_batchnorm"),
    "model.classifier.dropout": ("classifier_dropout", "fc_dropout"),
}
_POOLS = {"maxpool2": 2, "maxpool4": 4}
_VOCABULARIES = {
    "program_generator": ("words", "functions"),
    "execution_engine": ("functions", "answers"),
    "baseline": ("words", "answers"),
}


def translate(notes: Sequence[Mapping[str, Any]]) -> tuple[dict[str, Any], Assets]:
    """Each network's settings and vocabularies come from the last file that has it."""
    holders = {name: note for note in notes for name in _VOCABULARIES if note.get(f"{name}_kwargs")}
    settings = {key: value for name, note in holders.items() for key, value in note[f"{name}_kwargs"].items()}
    keys = {ours: settings[key] for ours, theirs in _KEYS.items() for key in theirs if key in settings}
    assets: Assets = {"from_pixels": False}
    if not holders:
        return keys, assets
    if settings.get("module_batchnorm"):
        raise InputError("This engine has BatchNorm inside its modules, which jtrain's do not.")
    for network, note in holders.items():
        found = read_vocabularies(note.get("vocab"), "The checkpoint's vocab")
        for name in _VOCABULARIES[network] & found.keys():
            if assets.setdefault(name, found[name]) != found[name]:
                raise InputError(f"These checkpoints number their {name} differently, so they do not belong together.")
    if "baseline" in holders:
        kind = str(holders["baseline"].get("baseline_type")).lower().replace("+", "_")
    else:
        kind = "joint" if len(holders) > 1 else "engine" if "execution_engine" in holders else "generator"
    if any("refexp_token_to_idx" in (note.get("vocab") or {}) for note in holders.values()):
        keys["model.task"] = "expressions"
    if width := keys.get("model.engine.width"):
        keys["model.mask.widths"] = [width, width, max(width // 4, 1), 4]
    if "model.classifier.pool" in keys:
        keys["model.classifier.pool"] = _POOLS.get(keys["model.classifier.pool"], 1)
    keys["model.classifier.projection"] = keys.get("model.classifier.projection") or 0
    return keys | {"model.architecture": kind, "model.engine.kernel": 3, "model.engine.modules": "residual"}, assets


def convert(tensors: Weights, config: ConfigDict, functions: Vocabulary) -> Weights:
    renamer, model = Renamer(tensors), config.model
    hidden = range(len(model.classifier.hidden))
    linears, norms = [*(f"mlp/dense_{index}" for index in hidden), "mlp/output"], [f"mlp/norm_{i}" for i in hidden]
    projection = ["summary/projection"] * bool(model.classifier.projection)
    if has_generator(config):
        for side in ("encoder", "decoder"):
            _move_reader(renamer, f"{side}_embed", f"{side}_rnn", f"generator/{side}", model.text.layers)
        renamer.dense("decoder_linear", "generator/output")
    if has_engine(config):
        stem = range(model.engine.stem_layers)
        _move_sequence(renamer, "stem", "engine", [f"stem_{i}" for i in stem], [f"stem_norm_{i}" for i in stem])
        if draws_masks(config):
            renamer.conv("classifier.0.conv1", "engine/head/first")
            renamer.conv("classifier.0.conv2", "engine/head/second")
            layers = [*(f"dense_{index}" for index in range(len(model.mask.widths))), "output"]
            _move_sequence(renamer, "classifier", "engine/head", layers, [])
        else:
            _move_sequence(
                renamer, "classifier", "engine", projection + linears, ["summary/norm"] * len(projection) + norms
            )
        _move_modules(renamer, [*RESERVED_TOKENS, *functions.tokens], model.engine.width)
    if model.architecture in BASELINES:
        _move_reader(renamer, "rnn.embed", "rnn.rnn", "baseline/encoder", model.text.layers)
        _move_sequence(renamer, "classifier", "baseline", linears, ["norm", *norms])
        for block in range(model.baseline.blocks):
            for index in (1, 2):
                renamer.conv(f"cnn.{block + 2}.conv{index}", f"baseline/conv_{block}_{index}")
                renamer.norm(f"cnn.{block + 2}.bn{index}", f"baseline/norm_{block}_{index}")
        _move_sequence(renamer, "cnn", "baseline", ["stem"] * bool(model.baseline.blocks) + projection, [])
        renamer.dense("image_proj", "baseline/projection")
        for index in range(model.baseline.rounds):
            for theirs, ours in (("Wv", "key"), ("Wu", "query"), ("Wp", "score")):
                renamer.dense(f"stacked-attn-{index}.{theirs}", f"baseline/{ours}_{index}")
    return renamer.result()


def _move_reader(renamer: Renamer, embedding: str, lstm: str, path: str, layers: int) -> None:
    renamer.move(f"{embedding}.weight", f"params/{path}/embed/embedding")
    for layer in range(layers):
        renamer.recurrent(lstm, f"{path}/lstm_{layer}", f"l{layer}")


def _move_sequence(renamer: Renamer, name: str, path: str, layers: list[str], norms: list[str]) -> None:
    """Take a Sequential's layers in their order, since their numbers shift with every option."""
    splits = [key.split(".") for key in renamer.rest]
    places = sorted(
        {int(parts[1]) for parts in splits if len(parts) == 3 and parts[0] == name and parts[1].isdecimal()}
    )
    norm_places = [place for place in places if f"{name}.{place}.running_mean" in renamer.rest]
    for place, ours in zip(norm_places, norms, strict=False):
        renamer.norm(f"{name}.{place}", f"{path}/{ours}")
    for place, ours in zip((place for place in places if place not in norm_places), layers, strict=False):
        (renamer.conv if ours.startswith("stem") else renamer.dense)(f"{name}.{place}", f"{path}/{ours}")


def _move_modules(renamer: Renamer, tokens: list[str], width: int) -> None:
    """Stack each layer of all modules in one table."""
    blocks = [f"{token}.res_block" if arity(token) == 2 else token for token in tokens]
    layers = {
        "first": [f"{block}.conv1" for block in blocks],
        "second": [f"{block}.conv2" for block in blocks],
        "merge": [f"{token}.proj" for token in tokens if arity(token) == 2],
    }
    if not layers["merge"]:
        renamer.rest |= {"idle.weight": np.zeros((width, 2 * width, 1, 1), np.float32), "idle.bias": np.zeros(width)}
        layers["merge"] = ["idle"]
    for table, names in layers.items():
        for name in names:
            if not {f"{name}.weight", f"{name}.bias"} <= renamer.rest.keys():
                raise InputError(f"The weights have no {name}, so they are not an engine's with this vocabulary.")
        kernels, biases = ([renamer.rest.pop(f"{name}.{kind}") for name in names] for kind in ("weight", "bias"))
        stacked = np.stack(kernels).transpose(0, 3, 4, 2, 1)
        renamer.rest[f"params/engine/{table}/kernel"] = stacked.reshape(len(names), -1, stacked.shape[-1])
        renamer.rest[f"params/engine/{table}/bias"] = np.stack(biases)
