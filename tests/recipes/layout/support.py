"""A few scenes in COCO's format, a small model and a small BERT."""

import json

import numpy as np
import safetensors.numpy
import torch

import jtrain
from benchmarks.peers.layout_train import Bert
from jtrain.nn.layers.bert import SIZES
from jtrain.recipes.layout.recipe import LayoutRecipe

TINY = {
    "batch_size": 4,
    "data.buckets": 1,
    "data.valid_share": 0,
    "data.max_objects": 3,
    "data.max_tokens": 8,
    "model.embedding": 12,
    "model.encoder_hidden": 8,
    "model.canvas": 8,
    "model.channels": [4, 4],
    "model.decoder_hidden": 16,
    "model.grid": 4,
    "decode.max_length": 4,
    "optimizer.warmup_steps": 5,
}
CATEGORIES = {7: "dog", 2: "<b>café", 30: "=1+1"}
SCENES = {
    11: ("a dog", [(7, [0, 50, 50, 50])]),
    12: ("Two dogs, apart.", [(7, [0, 50, 40, 40]), (7, [55, 10, 40, 40])]),
    13: ("the café's <script> sum", [(2, [10, 10, 80, 80]), (30, [50, 50, 30, 30])]),
    14: ("one wide sum", [(30, [0, 0, 100, 40])]),
}
PIECES = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "a", "dog", "##s", "two", "apart", "the", "cafe", "sum", "one", "wide"]
BERT = dict(zip(SIZES, (len(PIECES), 8, 1, 2, 12, 16, 2), strict=True)) | {"layer_norm_eps": 1e-12}


def coco():
    images = [{"id": image, "width": 100, "height": 100} for image in SCENES]
    captions = [{"image_id": image, "caption": caption} for image, (caption, _) in SCENES.items()]
    boxes = [
        {"image_id": image, "category_id": category, "bbox": list(box), "iscrowd": 0}
        for image, (_, objects) in SCENES.items()
        for category, box in objects
    ]
    categories = [{"id": category, "name": name} for category, name in CATEGORIES.items()]
    return {"images": images, "annotations": captions}, {
        "images": images,
        "annotations": boxes,
        "categories": categories,
    }


def write_coco(folder, captions=None, instances=None):
    folder.mkdir(parents=True, exist_ok=True)
    for name, given, default in zip(("captions", "instances"), (captions, instances), coco(), strict=True):
        (folder / f"{name}_mine.json").write_text(json.dumps(given or default, ensure_ascii=False), "utf-8")
    return folder / "captions_mine.json"


def write_bert_description(folder, settings):
    """Write the config.json and tokenizer.json of a Hugging Face model."""
    folder.mkdir(parents=True)
    special = {"special": True, "single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    lengths = {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    cleaning = dict.fromkeys(("clean_text", "handle_chinese_chars", "lowercase"), True)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": index, "content": piece} | special for index, piece in enumerate(PIECES[:4])],
        "normalizer": {"type": "BertNormalizer", "strip_accents": None} | cleaning,
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
        "model": {"type": "WordPiece", "unk_token": "[UNK]", "vocab": {x: i for i, x in enumerate(PIECES)}} | lengths,
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def write_one_object_scenes(folder, names):
    """Write a data set with these categories, in this order, and one scene of each, captioned "a NAME"."""
    images = [{"id": n, "width": 100, "height": 100} for n in range(len(names))]
    captions = [{"image_id": n, "caption": f"a {name}"} for n, name in enumerate(names)]
    boxes = [{"image_id": n, "category_id": n, "bbox": [20, 20, 50, 50]} for n in range(len(names))]
    categories = [{"id": n, "name": name} for n, name in enumerate(names)]
    return write_coco(
        folder, {"images": images, "annotations": captions}, {"annotations": boxes, "categories": categories}
    )


def tiny(name="layout", **keys):
    return jtrain.get_config(name, TINY | {key.replace("__", "."): value for key, value in keys.items()})


def recipe_for(train, **keys):
    return LayoutRecipe(tiny(data__train=train, **keys))


def write_bert(folder):
    """Write a random BERT, with the tensor names of Hugging Face's early checkpoints, and return its tensors."""
    write_bert_description(folder, BERT)
    torch.manual_seed(0)
    tensors = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor.numpy()
        for name, tensor in Bert(BERT).state_dict().items()
    }
    safetensors.numpy.save_file(tensors | {"cls.predictions.bias": np.zeros(3)}, folder / "model.safetensors")
    return tensors
