import json
import shutil

import jax
import numpy as np
import optax
import pytest
from PIL import Image

import jtrain
from jtrain.contract.recipe import Step
from jtrain.data.pipeline.batches import stack
from jtrain.main import main
from jtrain.recipes.layout.models.decoding import Reader, decode
from jtrain.recipes.layout.models.layers import TiledConv
from jtrain.recipes.layout.recipe import LayoutRecipe
from jtrain.storage.weights import as_variables
from jtrain.training.job import Job
from tests.recipes.layout.support import SCENES, TINY, coco, tiny, write_bert, write_coco
from tests.support import assert_same_bits, flags, latest_weights, rows

CAPTIONS = [caption for caption, _ in SCENES.values()]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A folder with a run that has memorised four scenes. Its `data.test` is missing, and training must not read it."""
    folder = tmp_path_factory.mktemp("layout")
    file = write_coco(folder)
    data = {"data.train": file, "data.valid": file, "data.test": folder / "missing.json"}
    jtrain.train(tiny(steps=250, optimizer__learning_rate=1e-2, **data), folder / "run")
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


def test_an_empty_layout_and_a_truncated_one_are_drawn_and_scored(folder, run, tmp_path):
    recipe = LayoutRecipe(jtrain.get_config(run.config, {"predict.output": tmp_path}))
    source = recipe.validation_data()["valid"]
    blank = {"boxes": np.full((4, 4), 0.5), "confidence": np.ones(4)}
    blank |= dict.fromkeys(("what_attention", "where_attention"), np.ones((4, 8)))
    empty, endless = (blank | {"rows": np.full((4, 4), kind)} for kind in (2, 3))
    first, second = recipe.predict(CAPTIONS[:2], lambda *_: [empty, endless])
    assert (first["objects"], first["truncated"], second["truncated"]) == ([], False, True)
    assert len(list(tmp_path.glob("*.png"))) == 2
    assert recipe.score(source, {0: empty})["unigram_f3"] == 0 and recipe.figures(source, {0: empty})[0].pictures

    recipe = LayoutRecipe(jtrain.get_config(run.config, {"predict.output": folder / "captions_mine.json" / "file"}))
    with pytest.raises(jtrain.TrainingError, match="name another --output"):
        recipe.predict(CAPTIONS[:1], lambda *_: [empty])


def test_eval_writes_the_originals_scenes_and_the_matches(folder, tmp_path, capsys):
    keys = {"metrics.scenes": tmp_path / "top1", "metrics.matches": tmp_path / "matches"}
    assert main(["eval", str(folder / "run"), *flags(keys)]) == 0
    scores = json.loads(capsys.readouterr().out)
    scene = json.loads((tmp_path / "top1/00/scenes/00_000000000013.json").read_text())
    assert (scene["clses"], scene["img_idx"], scene["width"], len(scene["boxes"])) == ([4, 5], 13, 100, 2)
    summary = json.loads((tmp_path / "top1/eval_info_top1.json").read_text())
    assert summary["unigram_coord"][0] == pytest.approx(scores["unigram_coord"]) and summary["bigram_R"] == 1
    assert len(list(tmp_path.glob("top1/00/images/*.jpg"))) == len(list(tmp_path.glob("matches/*.png"))) == 4


def test_results_writes_no_files(run, tmp_path):
    recipe = LayoutRecipe(jtrain.get_config(run.config, {"metrics.scenes": tmp_path, "metrics.matches": tmp_path}))
    scored = recipe.validation_data()["valid"], {0: {"rows": np.full((4, 4), 2), "boxes": np.full((4, 4), 0.5)}}
    assert [row["image_id"] for row in recipe.results(*scored)] == [11]
    assert not list(tmp_path.iterdir())
    recipe.write_results(*scored)
    assert {path.name for path in tmp_path.iterdir()} == {"00", "00_000000000011.png", "eval_info_top1.json"}


def test_the_test_split_is_scored_with_its_own_instances_and_without_the_training_data(folder, tmp_path, messages):
    captions, instances = coco()
    captions["annotations"] = captions["annotations"][:3]
    instances["categories"].reverse()
    instances["annotations"][0]["category_id"] = 30  # The model answers "a dog" with a dog, which is then wrong.
    keys = {"data.test": write_coco(tmp_path, captions, instances)}
    keys["data.test_instances"] = (tmp_path / "instances_mine.json").rename(tmp_path / "boxes.json")
    scores = jtrain.load(folder / "run", overrides=keys).evaluate(split="test")
    assert scores["count"] == 3 and scores["unigram_f3"] == pytest.approx(2 / 3)
    assert "3 of the 3 scenes of the test split overlap with the training data" in messages.text

    keys |= dict.fromkeys(("data.train", "data.valid"), tmp_path / "missing.json")
    assert jtrain.load(folder / "run", overrides=keys).evaluate(split="test")["loss"] == scores["loss"]


def test_a_run_does_not_resume_on_changed_data(folder, run, tmp_path):
    captions, instances = coco()
    instances["annotations"][0]["bbox"][1] = 0
    config = jtrain.get_config(run.config, {"data.train": write_coco(tmp_path, captions, instances), "steps": 251})
    with pytest.raises(jtrain.InputError, match=r"data.* changed"):
        jtrain.train(config, shutil.copytree(folder / "run", tmp_path / "run"))


def test_word_vectors_are_initial_weights_and_init_does_not_depend_on_them(folder, tmp_path):
    (tmp_path / "vectors.txt").write_text("dog 1 2 3\nsum 4 5 6\n")
    job = Job(tiny(data__train=folder / "captions_mine.json", model__word_vectors=tmp_path / "vectors.txt"))
    embedding = job.first_state().params["text"]["words"]["embedding"]
    np.testing.assert_array_equal(embedding[np.array(job.recipe.tokenizer("dog sum").ids[:2])], [[1, 2, 3], [4, 5, 6]])

    def initial_embedding(recipe):
        return jax.jit(lambda key: recipe.init(key)["params"]["text"]["words"]["embedding"])(jax.random.key(0))

    saved = LayoutRecipe(job.recipe.config, job.recipe.assets)
    np.testing.assert_array_equal(initial_embedding(job.recipe), initial_embedding(saved))


def test_samples_depend_on_the_seed_and_the_sentence_not_the_batch(folder):
    def sample(seed, sentences):
        keys = {"decode.temperature": 30, "decode.seed": seed, "predict.write": False}
        predictions = jtrain.load(folder / "run", overrides=keys).predict(sentences)
        return [[(entry["class"], entry["box"]) for entry in row["objects"]] for row in predictions]

    first = sample(0, CAPTIONS)
    assert sample(0, CAPTIONS[::-1]) == first[::-1]
    assert sample(1, CAPTIONS) != first


def test_without_teacher_forcing_the_loss_uses_the_models_own_choices(run):
    forced, free = (LayoutRecipe(jtrain.get_config(run.config, {"loss.teacher_forcing": x})) for x in (True, False))
    variables = jax.device_put(as_variables(run.weights()))
    batch = stack([forced.training_data().example(index, None) for index in (1, 2)], 2, real=2)
    batch["tokens"], batch["length"] = batch["tokens"][::-1], batch["length"][::-1]

    @jax.jit
    def measure(batch):
        text = free.model.apply(variables, batch["tokens"], batch["length"], method="encode")
        own = decode([Reader(free.model, variables, text)], 3).class_probabilities.argmax(-1)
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
