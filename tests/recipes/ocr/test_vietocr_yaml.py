import huggingface_hub
import lmdb
import numpy as np
import pytest
import torch
from torch import nn

import jtrain
from jtrain.recipes.ocr.recipe import OcrRecipe
from jtrain.schema.keys import flatten
from tests.support import LABELS, TINY_VIETOCR, write_lines

WHOLE = """\
vocab: 'ab''c 1'
device: cuda:0
backbone: vgg19_bn
cnn: {pretrained: false, hidden: 64, ss: &pools [[2, 2], [2, 2], [2, 1], [2, 1], [2, 1]], ks: *pools}
seq_modeling: transformer
transformer:
    d_model: 64
    nhead: 2
    num_encoder_layers: 3
    num_decoder_layers: 4
    dim_feedforward: 99
    max_seq_length: 1024
    pos_dropout: 0.2
    trans_dropout: 0.3
optimizer: {max_lr: 5e-4, pct_start: 0.25}
trainer: {batch_size: 7, print_every: 8, valid_every: 9, iters: 10, export: w.pth, log: null, metrics: 11}
dataset:
    name: hw
    data_root: ./lines/
    train_annotation: train.txt
    valid_annotation: null
    image_height: 64
    image_min_width: 40
    image_max_width: 800
dataloader: {num_workers: 2, pin_memory: True}
aug: {image_aug: false, masked_language_model: false}
predictor: {beamsearch: True}
pretrain: start.pth
quiet: False
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content, overrides=None):
        (tmp_path / "config.yml").write_text(content, "utf-8")
        return jtrain.get_config("config.yml", overrides)

    return read


def changes(config, base):
    return {key: value for key, value in flatten(config).items() if value != flatten(jtrain.get_config(base))[key]}


def test_every_setting_arrives(read, tmp_path, messages):
    assert changes(read("\ufeff" + WHOLE.replace("\n", "\r\n")), "ocr_vietocr_seq2seq") == {
        "data.vocabulary": "ab'c 1",
        "model.head": "transformer",
        "model.pools": [[2, 2], [2, 2], [2, 1], [2, 1], [2, 1]],
        **{"model.features": 64, "model.heads": 2, "model.encoder_layers": 3, "model.decoder_layers": 4},
        **{"model.feedforward": 99, "model.input_dropout": 0.2, "model.dropout": 0.3},
        **{"optimizer.learning_rate": 5e-4, "optimizer.peak_at": 0.25},
        **{"batch_size": 7, "log_every": 8, "eval_every": 9, "steps": 10, "eval_examples": 11},
        **{"data.train": f"{tmp_path}/lines/train.txt", "init_from": f"{tmp_path}/start.pth"},
        **{"data.height": 64, "data.min_width": 40, "data.max_width": 800, "data.workers": 2},
        **{"augment.vietocr": False, "loss.input_noise": 0, "decode.beam": 4},
    }
    assert not messages.text


def test_a_model_file_alone_overrides_the_base(read):
    assert not changes(read("seq_modeling: seq2seq\noptimizer: {max_lr: 0.001}"), "ocr_vietocr_seq2seq")
    assert read("backbone: resnet50\ncnn: {ss: [[9, 9]]}", {"epochs": 2}).optimizer.learning_rate == 3e-4


def test_a_file_for_the_original_loop_gets_its_noam_schedule(read):
    config = read("backbone: vgg19_bn\noptimizer: {init_lr: 0.1, n_warmup_steps: 4000}")
    assert config.optimizer.to_dict() == jtrain.get_config("ocr_vietocr").optimizer.to_dict()


def test_paths_start_from_the_data_root_and_fall_back_on_the_lmdb_copy(read, tmp_path):
    (tmp_path / "root/lists").mkdir(parents=True)
    write_lines(tmp_path / "root").rename(tmp_path / "root/lists/train.txt")
    with lmdb.open("valid_hw") as environment, environment.begin(write=True) as transaction:
        transaction.put(b"image-000000000", (tmp_path / "root/img/lines2.png").read_bytes())
        transaction.put(b"label-000000000", b"cab")
    dataset = "{name: hw, data_root: root, train_annotation: lists/train.txt, valid_annotation: gone.txt}"
    recipe = OcrRecipe(read(f"backbone: vgg19_bn\ndataset: {dataset}"))
    assert (recipe.training_data().texts, recipe.validation_data()["valid"].texts) == (LABELS, ["cab"])
    (tmp_path / "root").rename(tmp_path / "moved")
    assert OcrRecipe(read(f"dataset: {dataset}", {"data.root": "moved"})).training_data().texts == LABELS


@pytest.mark.parametrize("content", ["pretrain: https://example.invalid/w.pth", "pretrain: {id_or_url: abc}"])
def test_a_request_for_pretrained_weights_stops_a_new_run_and_both_remedies_work(read, tmp_path, content):
    overrides = {"data.train": write_lines(tmp_path)}
    with pytest.raises(jtrain.InputError, match=r"--config.init_from=FILE.*--config.model.needs_pretrained=False"):
        jtrain.train(read(content, overrides), tmp_path / "run")
    OcrRecipe(read(content, {"init_from": "w.pth"})).check_start()
    OcrRecipe(read(content, {"model.needs_pretrained": "False"})).check_start()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seq_modeling: convseq2seq", "must be transformer or seq2seq"),
        ("trainer: {batch_size: many}", "config.yml: trainer.batch_size is 'many'"),
        ("trainer: {itres: 5}", "trainer.itres; the nearest that it reads is trainer.iters"),
        ("vocab: 0123", "vocab is 83, but must be text"),
        ("cnn: {hidden: 64}\ntransformer: {d_model: 32}", "cnn.hidden and transformer.d_model must be equal"),
        ("cnn: {ss: [[2, 2]], ks: [[3, 3]]}", "must be equal"),
        ("vocab: a\ntrainer:\n\titers: 5", "config.yml:3: this is not plain YAML"),
        ("vocab: !!python/object/apply:os.getcwd []", "config.yml:1: this is not plain YAML"),
        ("name: something else", "not the config of a project that jtrain replaces"),
        ("", "not the config of a project"),
    ],
)
def test_what_cannot_be_carried_over_is_refused(read, content, message):
    with pytest.raises(jtrain.InputError, match=message):
        read(content)


def test_a_quoted_number_equals_a_bare_one(tmp_path):
    (tmp_path / "quoted.yml").write_text(WHOLE.replace("d_model: 64", "d_model: '64'"))
    assert jtrain.get_config(tmp_path / "quoted.yml").model.features == 64


def test_the_vgg_starts_from_imagenet_by_name_or_file(read, tmp_path, monkeypatch):
    """The file is a narrow network in torchvision's layout, which is also timm's."""
    torch.manual_seed(0)
    first, second = ([nn.Conv2d(x, y, 3, padding=1), nn.BatchNorm2d(y), nn.ReLU()] for x, y in ((3, 8), (8, 16)))
    network = nn.ModuleDict(
        {"features": nn.Sequential(*first, nn.MaxPool2d(2), *second), "classifier": nn.Linear(2, 2)}
    )
    network["features"](torch.rand(2, 3, 8, 8))  # This moves BatchNorm's statistics.
    torch.save(network.eval().state_dict(), file := tmp_path / "vgg.pth")
    asked = []
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repo, _: asked.append(repo) or str(file))
    keys = TINY_VIETOCR | {"data.train": write_lines(tmp_path), "data.valid_share": 0}
    by_name = jtrain.create_state(read("cnn: {pretrained: True}", keys))
    by_file = jtrain.create_state(jtrain.get_config("ocr_vietocr", keys | {"model.pretrained": file}))
    images = torch.rand(1, 3, 32, 16)
    pooled = nn.Sequential(*first, nn.AvgPool2d(2), *second, nn.AvgPool2d((4, 1)))(images).permute(0, 2, 3, 1).detach()
    for state in (by_name, by_file):
        vgg = state.recipe.model.bind(state.variables).encoder.backbone
        found, _ = vgg(images.permute(0, 2, 3, 1).numpy(), np.ones((1, 16), bool), training=False)
        np.testing.assert_allclose(found, pooled, atol=1e-5)
    jtrain.create_state(read("cnn: {pretrained: False}", keys))
    assert asked == ["timm/vgg19_bn.tv_in1k"]
    with pytest.raises(jtrain.InputError, match="Is it a vgg19_bn"):
        jtrain.create_state(read("cnn: {pretrained: True}", keys | {"model.depths": [2, 1]}))
