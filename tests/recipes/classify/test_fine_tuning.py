"""Backbones from a model's folder or a user's module, and the aids to fine-tuning them."""

import json

import flax.linen as nn
import jax
import numpy as np
import pytest
import safetensors.numpy
import torch
from PIL import Image
from sklearn.utils.class_weight import compute_class_weight
from torch.nn import functional

import jtrain
from jtrain.contract.checks import variable_shapes
from jtrain.contract.recipe import Step
from jtrain.recipes.classify.losses import balanced_weights, classification_loss
from jtrain.recipes.classify.models.model import layer_depths
from jtrain.storage.weights import by_path
from tests.recipes.classify.support import TINY, recipe_for, write_chexpert
from tests.support import assert_close

WIDTH, PATCH, GRID, DEPTH = 8, 8, 3, 2
DESCRIPTION = {"model_type": "vit", "hidden_size": WIDTH, "num_hidden_layers": DEPTH, "num_attention_heads": 2}
DESCRIPTION |= {"intermediate_size": 12, "patch_size": PATCH, "image_size": PATCH * GRID, "layer_norm_eps": 1e-5}
MEAN, DEVIATION = [0.2, 0.3, 0.4], [0.5, 0.6, 0.7]


def write_vit(folder, **changes):
    """Write PyTorch's own layers in transformers' layout, and return a function that runs them."""
    torch.manual_seed(0)
    project, norm = torch.nn.Conv2d(3, WIDTH, PATCH, PATCH), torch.nn.LayerNorm(WIDTH)
    first, positions = torch.randn(1, 1, WIDTH), torch.randn(1, 1 + GRID**2, WIDTH)
    options = {"batch_first": True, "norm_first": True}
    layers = [torch.nn.TransformerEncoderLayer(WIDTH, 2, 12, 0, "gelu", **options) for _ in range(DEPTH)]
    modules = {"embeddings.patch_embeddings.projection": project, "layernorm": norm}
    tensors = {"embeddings.cls_token": first, "embeddings.position_embeddings": positions, "pooler.dense.bias": first}
    for index, layer in enumerate(layers):
        own = {"layernorm_before": layer.norm1, "layernorm_after": layer.norm2, "intermediate.dense": layer.linear1}
        own |= {"output.dense": layer.linear2, "attention.output.dense": layer.self_attn.out_proj}
        modules |= {f"encoder.layer.{index}.{name}": module for name, module in own.items()}
        for kind in ("weight", "bias"):
            parts = zip(("query", "key", "value"), getattr(layer.self_attn, f"in_proj_{kind}").chunk(3), strict=True)
            tensors |= {f"encoder.layer.{index}.attention.attention.{name}.{kind}": x for name, x in parts}
    tensors |= {f"{name}.{kind}": x for name, module in modules.items() for kind, x in module.named_parameters()}
    folder.mkdir()
    safetensors.numpy.save_file(
        {f"vit.{x}": y.detach().numpy() for x, y in tensors.items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps(DESCRIPTION | changes))
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": DEVIATION}))

    def features(pixels):
        x = project(torch.tensor((pixels / 255 - MEAN) / DEVIATION).float().permute(2, 0, 1)[None])
        grid = positions[:, 1:].reshape(1, GRID, GRID, WIDTH).permute(0, 3, 1, 2)
        x = x + functional.interpolate(grid, x.shape[2:], mode="bicubic")
        x = torch.cat([first + positions[:, :1], x.flatten(2).transpose(1, 2)], 1)
        return norm(torch.nn.Sequential(*layers)(x))[0, 0].detach().numpy()

    return features


def finetune(folder, **keys):
    own = {"data.train": write_chexpert(folder), "data.valid_share": 0, "data.size": 36, "data.blank": "negative"}
    own |= {"model.pretrained": folder / "vit", "batch_size": 8, "steps": 0, "optimizer.ema_decay": None}
    return jtrain.get_config("classify_finetune", own | {key.replace("__", "."): x for key, x in keys.items()})


def test_a_folder_gives_its_sizes_and_normalisation_to_a_run_and_its_descendants(tmp_path):
    features = write_vit(tmp_path / "vit")
    jtrain.train(finetune(tmp_path), tmp_path / "run").export(tmp_path / "export")
    (tmp_path / "vit").rename(tmp_path / "gone")
    run = jtrain.train(finetune(tmp_path, init_from=tmp_path / "export", predict__embeddings=True), tmp_path / "next")
    pixels = np.random.default_rng(0).integers(0, 256, (36, 36, 3), np.uint8)
    np.testing.assert_allclose(run.predict(Image.fromarray(pixels))[0]["embedding"], features(pixels), atol=1e-5)
    run.config.predict.maps = True
    with pytest.raises(jtrain.InputError, match="A ViT gives one vector"):
        run.predict(Image.fromarray(pixels))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_act": "quick_gelu"}, "its hidden_act is 'quick_gelu'"),
        ({"model_type": "swin"}, "is transformers' swin"),
        ({"patch_size": None}, "neither timm's nor transformers'"),
        ({"num_hidden_layers": 3}, r"blocks\.2\..* is missing"),
        ({"architecture": "convnextv2_tiny"}, "The nearest is convnext_tiny"),
        ({"architecture": "vit_tiny_patch16_224", "global_pool": "avg"}, "its global_pool is 'avg'"),
    ],
)
def test_a_network_that_would_give_other_features_is_refused(tmp_path, changes, message):
    write_vit(tmp_path / "vit", **changes)
    with pytest.raises(jtrain.InputError, match=message):
        jtrain.train(finetune(tmp_path), tmp_path / "run")


def test_a_bare_file_needs_its_network_named(tmp_path):
    write_vit(tmp_path / "vit")
    with pytest.raises(jtrain.InputError, match="does not describe its network"):
        jtrain.create_state(finetune(tmp_path, model__pretrained=tmp_path / "vit/model.safetensors"))


def test_each_layer_moves_by_its_share_of_the_next_ones_rate(tmp_path):
    write_vit(tmp_path / "vit")
    keys = {"optimizer__name": "sgd", "optimizer__schedule": "constant", "optimizer__warmup_steps": 0, "steps": 1}
    keys |= {"optimizer__learning_rate": 1.0, "optimizer__weight_decay": 0.0, "optimizer__clip_norm": None}
    state = jtrain.create_state(finetune(tmp_path, optimizer__layer_decay=0.5, **keys))
    updated = jax.jit(lambda x: x.apply_gradients(grads=jax.tree.map(np.ones_like, state.params)))(state)
    moves = by_path(jax.tree.map(lambda x, y: float((x - y).mean()), state.params, updated.params))
    expected = {"head/bias": 1, "backbone/norm/scale": 1, "backbone/blocks.1.mlp.fc1/kernel": 0.5}
    expected |= {"backbone/blocks.0.norm1/bias": 0.25, "backbone/pos_embed": 0.125}
    assert {path: moves[path] for path in expected} == pytest.approx(expected, rel=1e-5)
    with pytest.raises(jtrain.InputError, match="needs a recipe that numbers its layers"):
        jtrain.create_state(jtrain.get_config("xor", {"optimizer.layer_decay": 0.5}))


@pytest.mark.parametrize(
    ("backbone", "in_order"),
    [
        ("resnet18", ["conv1", "layer1.1.bn2", "layer2.0.conv1", "layer3.1.conv1", "layer4.1.bn2"]),
        ("convnext_atto", ["stem.1", "stages.0.blocks.1.norm", "stages.1.downsample.1", "stages.2.blocks.5.norm"]),
    ],
)
def test_a_convolutional_networks_layers_are_its_stages(tmp_path, backbone, in_order):
    paths = by_path(variable_shapes(recipe_for(write_chexpert(tmp_path), model__backbone=backbone))["params"])
    depths = {path.rpartition("/")[0]: depth for path, depth in layer_depths(paths).items()}
    assert [depths[f"backbone/{name}"] for name in in_order] == list(range(len(in_order))) and depths["head"] == 5


def test_drop_path_skips_the_last_branch_for_its_share_of_the_images_and_rescales_the_rest():
    net, images = jtrain.nn.Convnext(width=4, depths=(2,), drop_path=0.25), np.ones((2000, 4, 4, 3), np.float32)
    variables = jax.jit(net.init)(jax.random.key(0), images[:1])
    variables = jax.tree.map(lambda x: np.random.default_rng(0).normal(size=x.shape).astype(np.float32), variables)

    def with_last_branch_times(factor):
        params = variables["params"] | {
            "stages.0.blocks.1.gamma": variables["params"]["stages.0.blocks.1.gamma"] * factor
        }
        return jax.jit(net.apply)({"params": params}, images[:1])

    found = jax.jit(lambda key: net.apply(variables, images, training=True, rngs={"dropout": key}))(jax.random.key(1))
    is_dropped, is_kept = (np.isclose(found, with_last_branch_times(x), atol=1e-4).all((1, 2, 3)) for x in (0, 4 / 3))
    assert (is_dropped ^ is_kept).all() and is_dropped.mean() == pytest.approx(0.25, abs=0.03)


def test_smoothing_and_class_weights_are_pytorchs():
    rng = np.random.default_rng(0)
    logits, classes, findings = (
        torch.tensor(rng.normal(size=(6, 3))),
        rng.integers(3, size=6),
        rng.integers(2, size=(6, 3)),
    )
    weights = [0.5, 2.0, 7.0]

    def ours(labels, exclusive):
        term = classification_loss(
            logits.numpy(), labels.astype(np.float32), np.ones(6), exclusive, "ignore", 0.2, weights
        )
        return float(term.total / term.count)

    of_tasks = torch.tensor(weights, dtype=float)
    expected = functional.cross_entropy(logits, torch.tensor(classes), of_tasks, label_smoothing=0.2)
    assert ours(np.eye(3)[classes], True) == pytest.approx(expected.item(), rel=1e-5)
    expected = functional.binary_cross_entropy_with_logits(
        logits, torch.tensor(0.8 * findings + 0.1), pos_weight=of_tasks
    )
    assert ours(findings, False) == pytest.approx(expected.item(), rel=1e-5)


def test_balanced_weights_are_scikit_learns_and_come_from_the_training_labels(tmp_path):
    classes = np.repeat([0, 1, 2], [1, 3, 8])
    counts = np.stack([12 - np.bincount(classes), np.bincount(classes)], 1)
    assert balanced_weights(counts, True) == pytest.approx(
        compute_class_weight("balanced", classes=np.arange(3), y=classes)
    )
    file = write_chexpert(tmp_path)
    assert recipe_for(file, loss__class_weights="balanced").assets["class_weights"] == pytest.approx([4 / 3, 3 / 4, 1])
    with pytest.raises(jtrain.InputError, match="needs 3 numbers, for Edema"):
        recipe_for(file, loss__class_weights=[1, 2]).assets  # noqa: B018


def test_mixup_blends_pixels_and_losses_by_one_share_and_only_in_training(tmp_path):
    keys = {"augment__flip": False, "augment__zoom": 0.0, "loss__uncertain": "zeros"}
    recipe = recipe_for(write_chexpert(tmp_path), augment__mixup=4.0, **keys)
    source = recipe.training_data()
    assert "share" not in source.example(0, None)
    examples = source.read_batch(range(8), [np.random.default_rng(seed) for seed in range(8)])
    assert_close(examples[5], source.example(5, np.random.default_rng(5)), 0)
    batch = {name: np.stack([x[name] for x in examples]) for name in examples[0]} | {"mask": np.ones(8, bool)}
    share = batch["share"][:, None]
    soft = (1 - share) * batch["labels"].clip(0) + share * batch["other_labels"].clip(0)
    assert len(set(soft[:, 0])) > 3
    np.testing.assert_allclose(batch["image"].mean((1, 2, 3)), 50 + 150 * soft[:, 0], atol=3)  # Edema is bright.
    variables = jax.jit(recipe.init)(jax.random.key(0))
    loss = jax.jit(lambda batch: recipe.loss(variables, batch, Step(True, jax.random.key(0)))[0]["loss"].mean)
    plain = {name: x for name, x in batch.items() if name != "share"} | {"labels": soft}
    np.testing.assert_allclose(loss(batch), loss(plain), rtol=1e-5)


class Own(nn.Module):
    """Flax's own BatchNorm and dropout, which know nothing of devices."""

    @nn.compact
    def __call__(self, images, train):
        maps = nn.BatchNorm(not train)(nn.Conv(5, (8, 8), 8, use_bias=False)(images))
        return nn.Dropout(0.2, deterministic=not train)(nn.relu(maps))


def train_own(folder, run):
    keys = {"model.backbone": f"{__name__}:Own", "data.train": folder / "xrays/train.csv", "data.valid_share": 0}
    keys |= {
        "steps": 2,
        "optimizer.name": "sgd",
        "optimizer.warmup_steps": 0,
        "model.pretrained": folder / "own.safetensors",
    }
    return jtrain.train(jtrain.get_config("classify", TINY | keys), folder / run).weights()


def test_a_users_module_starts_from_its_own_file_and_trains_alike_on_any_number_of_devices(tmp_path, on_devices):
    write_chexpert(tmp_path)
    start = jax.device_get(by_path(Own().init(jax.random.key(7), np.ones((1, 8, 8, 3)), False)))
    safetensors.numpy.save_file(start, tmp_path / "own.safetensors")
    weights = train_own(tmp_path, "one")
    assert 0 < np.abs(weights["params/backbone/Conv_0/kernel"] - start["params/Conv_0/kernel"]).max() < 0.01
    assert weights["batch_stats/backbone/BatchNorm_0/mean"].any()
    assert_close(on_devices(train_own, tmp_path, "four"), weights)
    run = jtrain.load(tmp_path / "one", overrides={"predict.maps": True, "predict.embeddings": True})
    (row,) = run.predict(next(tmp_path.rglob("view1.png")))
    assert len(row["embedding"]) == 5 and len(row["maps"]) == 3

    stored = tmp_path / "one/config.json"
    stored.write_text(stored.read_text().replace(f"{__name__}:Own", "os:abort"))
    with pytest.raises(jtrain.InputError, match="--trust-code"):
        jtrain.load(tmp_path / "one")
