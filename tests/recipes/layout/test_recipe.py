import json
import shutil

import jax
import numpy as np
import optax
import pytest
from PIL import Image

import jtrain
from jtrain.core.recipe import Step
from jtrain.core.weights import as_variables
from jtrain.data.batches import stack
from jtrain.main import main
from jtrain.recipes.layout.decoding import compose
from jtrain.recipes.layout.layers import TiledConv
from jtrain.recipes.layout.recipe import LayoutRecipe
from tests.recipes.layout.support import SCENES, TINY, tiny, write_bert, write_coco
from tests.support import assert_same_bits, flags, latest_weights, rows

CAPTIONS = [caption for caption, _ in SCENES.values()]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a run that has learnt four scenes by heart."""
    folder = tmp_path_factory.mktemp("layout")
    file = write_coco(folder)
    jtrain.train(tiny(data__train=file, data__valid=file, steps=250, optimizer__learning_rate=1e-2), folder / "run")
    return folder


@pytest.fixture(scope="module")
def run(folder):
    return jtrain.load(folder / "run")


def test_it_learns_and_predicts_with_figures_in_the_run(folder, run):
    scores = rows(folder / "run", "valid")[-1]
    assert scores["unigram_f3"] == pytest.approx(1) and scores["cell_accuracy"] == 1
    predictions = run.predict(CAPTIONS)
    assert [entry["class"] for entry in predictions[2]["objects"]] == ["<b>café", "=1+1"]
    np.testing.assert_allclose(predictions[0]["objects"][0]["box"], [1 / 3, 2 / 3, 0.5, 0.5], atol=0.01)
    assert set(predictions[0]["objects"][0]["words"]) == {"a", "dog", "[end]"}
    assert len({row["figure"] for row in predictions}) == 4
    assert predictions[2]["figure"].startswith(str(folder / "run" / "predictions" / "the-caf-s-script-sum"))
    assert len(Image.open(predictions[2]["figure"]).getcolors(10_000)) > 10
    report = (folder / "run" / "report.html").read_text()
    assert "&lt;script&gt;" in report and "<script>" not in report


def test_odd_sentences_work_or_say_why_not(run, tmp_path, messages):
    (tmp_path / "lines.txt").write_text("a dog\r\n\r\nA yak DOG!\r\n", "utf-8-sig")
    plain, strange, long, *refused = run.predict([tmp_path / "lines.txt", "a dog " * 50, " ", "yak", "dog " * 9999])
    assert strange["objects"] == plain["objects"] and strange["unknown_words"] == ["yak"]
    assert long["sentence_cut"] and not plain["sentence_cut"] and "Only the first 8 tokens" in messages.text
    for row, cause in zip(refused, ("has no words", "no word that the model knows", "longer than"), strict=True):
        assert cause in row["error"] and len(row["input"]) < 100


def test_an_empty_layout_and_a_cut_one_are_drawn_and_scored(folder, run, tmp_path):
    recipe, source = LayoutRecipe(run.config), LayoutRecipe(run.config).validation_data()["valid"]
    recipe.config = jtrain.get_config(run.config, {"predict.output": tmp_path})
    blank = {"boxes": np.full((4, 4), 0.5), "confidence": np.ones(4)}
    blank |= dict.fromkeys(("what_attention", "where_attention"), np.ones((4, 8)))
    empty, endless = (blank | {"rows": np.full((4, 4), kind)} for kind in (2, 3))
    first, second = recipe.predict(CAPTIONS[:2], lambda _: [empty, endless])
    assert (first["objects"], first["truncated"], second["truncated"]) == ([], False, True)
    assert len(list(tmp_path.glob("*.png"))) == 2
    assert recipe.score(source, {0: empty})["unigram_f3"] == 0 and recipe.figures(source, {0: empty})[0].pictures

    recipe.config.predict.output = str(folder / "captions_mine.json" / "not a folder")
    assert next(recipe.predict(CAPTIONS[:1], lambda _: [empty]))["figure"] is None


def test_eval_writes_the_originals_scenes_and_the_matches(folder, tmp_path, capsys):
    keys = {"metrics.scenes": tmp_path / "top1", "metrics.matches": tmp_path / "matches"}
    assert main(["eval", str(folder / "run"), *flags(keys)]) == 0
    scores = json.loads(capsys.readouterr().out)
    scene = json.loads((tmp_path / "top1/00/scenes/00_000000000013.json").read_text())
    assert (scene["clses"], scene["img_idx"], scene["width"], len(scene["boxes"])) == ([4, 5], 13, 100, 2)
    summary = json.loads((tmp_path / "top1/eval_info_top1.json").read_text())
    assert summary["unigram_coord"][0] == pytest.approx(scores["unigram_coord"]) and summary["bigram_R"] == 1
    assert len(list(tmp_path.glob("top1/00/images/*.jpg"))) == len(list(tmp_path.glob("matches/*.png"))) == 4


def test_samples_follow_the_seed_and_the_sentence_not_the_batch(folder):
    def sample(seed, sentences):
        keys = {"decode.temperature": 30, "decode.seed": seed, "predict.write": False}
        predictions = jtrain.load(folder / "run", overrides=keys).predict(sentences)
        return [[(entry["class"], entry["box"]) for entry in row["objects"]] for row in predictions]

    first = sample(0, CAPTIONS)
    assert sample(0, CAPTIONS[::-1]) == first[::-1]
    assert sample(1, CAPTIONS) != first


def test_without_teacher_forcing_the_loss_follows_the_models_own_choices(run):
    forced, free = (LayoutRecipe(jtrain.get_config(run.config, {"loss.teacher_forcing": x})) for x in (True, False))
    variables = jax.device_put(as_variables(run.weights()))
    batch = stack([forced.training_data().example(index, None) for index in (1, 2)], 2, real=2)
    batch["tokens"], batch["length"] = batch["tokens"][::-1], batch["length"][::-1]

    @jax.jit
    def measure(batch):
        text = free.model.apply(variables, batch["tokens"], batch["length"], method="read")
        own = compose(free.model, variables, text, 3).class_probabilities.argmax(-1)
        terms = [recipe.loss(variables, batch, Step(True, jax.random.key(0)))[0] for recipe in (forced, free)]
        return (own == batch["rows"][..., 0]).sum(), terms

    right, (with_truth, with_own) = measure(batch)
    assert with_own["class_accuracy"].total == right == 2
    assert abs(with_own["prediction_loss"].total - with_truth["prediction_loss"].total) > 1


def test_a_tiled_vector_gives_what_joining_it_to_every_cell_does():
    rng, layer = np.random.default_rng(0), TiledConv(5, np.float32)
    x, vector = rng.normal(size=(2, 4, 4, 3)).astype(np.float32), rng.normal(size=(2, 6)).astype(np.float32)
    variables = layer.init(jax.random.key(0), x, vector)
    joined = np.concatenate([x, np.broadcast_to(vector[:, None, None], (2, 4, 4, 6))], -1)
    np.testing.assert_allclose(layer.apply(variables, x, vector), layer.apply(variables, joined), atol=1e-5)


@pytest.mark.slow
def test_bert_and_the_box_head_learn_with_two_optimisers_and_resume_exactly(tmp_path):
    tensors, file = write_bert(tmp_path / "bert"), write_coco(tmp_path)
    groups = [
        {"match": "/bert/words/", "frozen": True},
        {"match": "^text/", "name": "adamw", "schedule": "noam", "learning_rate": 1e-3, "clip_norm": 1.0},
    ]
    keys = TINY | {"data.train": file, "data.valid": file, "model.bert": tmp_path / "bert", "model.head": "box"}
    keys |= {"optimizer.groups": groups, "optimizer.accumulate": 2, "batch_size": 2, "optimizer.learning_rate": 1e-2}
    keys |= {"loss.attention_weight": 0.1, "loss.end_weight": 0.1, "remat": True, "eval_every": 0}
    jtrain.train(jtrain.get_config("layout_coco_small", keys | {"steps": 200}), tmp_path / "whole")
    jtrain.train(jtrain.get_config("layout_coco_small", keys | {"steps": 3}), tmp_path / "parts")
    shutil.rmtree(tmp_path / "bert")
    jtrain.train(jtrain.get_config("layout_coco_small", keys | {"steps": 200}), tmp_path / "parts")
    weights = latest_weights(tmp_path / "whole")
    assert_same_bits(latest_weights(tmp_path / "parts"), weights)

    words, scale = weights["params/text/bert/words/embedding"], weights["params/text/bert/norm/scale"]
    np.testing.assert_array_equal(words, tensors["bert.embeddings.word_embeddings.weight"])
    assert 0 < optax.tree.norm(scale - tensors["bert.embeddings.LayerNorm.gamma"]) < 0.5
    scores = rows(tmp_path / "whole", "valid")[-1]
    assert scores["class_accuracy"] > 0.8 and max(scores["x_mse"], scores["width_mse"]) < 0.005


def test_weights_that_do_not_fit_the_text_encoder_are_refused(folder, tmp_path):
    tensors = write_bert(tmp_path / "bert")
    recipe = LayoutRecipe(tiny(model__bert=tmp_path / "bert"))
    with pytest.raises(jtrain.InputError, match="expand/kernel is missing"):
        recipe.import_weights({name: x for name, x in tensors.items() if "intermediate" not in name})
    with pytest.raises(jtrain.InputError, match="layout_lang_vocab"):
        recipe.import_weights({"text_encoder.rnn.bias_ih_l0": np.zeros(3)})
    with pytest.raises(jtrain.InputError, match="another text encoder"):
        jtrain.train(tiny(model__bert=tmp_path / "bert", init_from=folder / "run"), tmp_path / "run")
