"""Ensembles, against their members' own probabilities averaged by hand."""

import collections
import itertools
import json
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jtrain
from jtrain.data.vocabulary import END, PAD, START
from jtrain.main import main
from jtrain.recipes.caption.models.decoding import BoundModel
from jtrain.recipes.ocr.models.decoding import Reader, decode_frames
from jtrain.recipes.ocr.models.encoders import EncoderOutput
from tests.recipes.caption import support as caption
from tests.recipes.classify import support as classify
from tests.support import toy
from tests.test_configs import sample_input, shrunk


@pytest.fixture(scope="module")
def classifiers(tmp_path_factory):
    """Two runs that differ in their width and their head. The second was trained on the first's validation images."""
    folder = tmp_path_factory.mktemp("ensemble")
    files = classify.write_chexpert(folder), classify.write_chexpert(folder, "valid", 100)
    common = classify.TINY | {"steps": 2, "eval_every": 1, "optimizer.warmup_steps": 0}
    own = {}, {"model.width": 2, "loss.uncertain": "three_class"}
    for name, keys, (train, valid) in zip("ab", own, (files, files[::-1]), strict=True):
        jtrain.train(
            jtrain.get_config("classify", common | keys | {"data.train": train, "data.valid": valid}), folder / name
        )
    return folder


def probabilities(rows):
    return np.array([list(row["probabilities"].values()) for row in rows])


def test_a_classifiers_probabilities_and_thresholds_are_the_members_means(classifiers, capsys):
    runs = [jtrain.load(classifiers / name) for name in "ab"]
    images = classifiers / "xrays/valid"
    expected = np.mean([probabilities(run.predict(images)) for run in runs], 0)
    assert np.abs(expected - probabilities(runs[0].predict(images))).max() > 1e-3
    assert main(["predict", f"{classifiers}/a", "--with", f"{classifiers}/b", str(images)]) == 0
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    np.testing.assert_allclose(probabilities(rows), expected, atol=1e-5)
    thresholds = np.mean([special.expit(run.weights()["tuned/thresholds"]) for run in runs], 0)
    assert [list(row["decisions"].values()) for row in rows] == (expected >= thresholds).tolist()


def test_a_score_counts_the_rows_that_any_member_was_trained_on(classifiers, messages):
    first, second = (jtrain.load(classifiers / name) for name in "ab")
    assert first.evaluate()["overlap"] == 0
    scores = jtrain.Ensemble([first, second]).evaluate()
    assert scores["overlap"] == scores["count"] == 8 and "flatters the scores" in messages.text
    assert "loss" not in scores


def test_the_best_checkpoints_make_an_ensemble_that_leaves_the_runs_results_alone(classifiers, capsys):
    run = classifiers / "a"
    assert main(["eval", str(run), "--ensemble=2"]) == 0
    by_hand = jtrain.Ensemble([jtrain.load(run, checkpoint=step) for step in (1, 2)]).evaluate()
    assert json.loads(capsys.readouterr().out)["log_loss"] == pytest.approx(by_hand["log_loss"], rel=1e-5)
    assert not (run / "predictions.jsonl").exists()
    for flags, cause in ((["--ensemble=3"], "has kept number 2"), (["--ensemble=2", "--average=2"], "without")):
        assert main(["eval", str(run), *flags]) == 2
        assert cause in capsys.readouterr().err


def test_a_change_of_config_takes_effect_and_members_that_see_other_images_are_refused(classifiers):
    runs = [jtrain.load(classifiers / name) for name in "ab"]
    ensemble = jtrain.Ensemble(runs)
    image = next((classifiers / "xrays").rglob("*.png"))
    runs[0].config.predict.embeddings = True
    assert len(ensemble.predict(image)[0]["embedding"]) == 8 * (4 + 2)
    runs[1].config.data.size = 64
    with pytest.raises(jtrain.InputError, match=r"b cannot be in an ensemble with .*differ in: data\.size"):
        ensemble.predict(image)


def test_a_recipe_without_the_hook_and_a_list_of_paths_are_refused(tmp_path):
    run = jtrain.train(toy(steps=0), tmp_path)
    with pytest.raises(jtrain.InputError, match="lacks infer_ensemble"):
        jtrain.Ensemble([run, run])
    with pytest.raises(jtrain.InputError, match=r"what jtrain\.load returns"):
        jtrain.Ensemble([tmp_path, tmp_path])


def test_a_regressions_error_is_that_of_the_mean_value(tmp_path):
    xs = np.linspace(0, 1, 20)
    (tmp_path / "t.csv").write_text("x,y\n" + "".join(f"{x},{50 * x + 7}\n" for x in xs))
    keys = {"data.train": tmp_path / "t.csv", "data.valid": tmp_path / "t.csv", "data.regression": True, "steps": 1}
    keys["checkpoint.metric"] = "loss"
    runs = [jtrain.train(jtrain.get_config("xor", keys | {"seed": seed}), tmp_path / str(seed)) for seed in (0, 1)]
    values = np.mean([[row["value"] for row in run.predict([[x] for x in xs])] for run in runs], 0)
    rmse = np.sqrt(np.mean((values - 50 * xs - 7) ** 2))
    assert jtrain.Ensemble(runs).evaluate()["rmse"] == pytest.approx(rmse, rel=1e-4)


def test_each_word_of_a_caption_is_the_likeliest_by_the_members_mean(tmp_path):
    file = caption.write_clips(tmp_path)
    recipes = [caption.recipe_for(file, model__decoder=decoder) for decoder in ("attention_gru", "transformer")]
    members = [jtrain.Member(x, jax.jit(x.init)(jax.random.key(seed))) for seed, x in enumerate(recipes)]
    frames = np.random.default_rng(0).normal(size=(3, 16, 32)).astype(np.float32)
    batch = {"frames": frames, "length": np.array([16, 8, 12]), "mask": np.ones(3, bool)}

    @jax.jit
    def run():
        outputs = recipes[0].infer_ensemble(members, batch)
        models = [BoundModel(recipe.model, variables) for recipe, variables in members]
        return outputs, [model.teacher_force(model.encode(batch)[0], outputs["tokens"])[0] for model in models]

    outputs, logits = jax.device_get(run())
    means = special.softmax(np.array(logits), -1).mean(0)
    is_token = np.arange(means.shape[1]) < outputs["lengths"][:, None]
    assert is_token.sum() > 6
    np.testing.assert_array_equal(outputs["tokens"][is_token], means.argmax(-1)[is_token])
    np.testing.assert_allclose(outputs["probabilities"][is_token], means.max(-1)[is_token], rtol=1e-4)


def test_ctc_members_vote_on_each_character_wherever_they_emit_it():
    """Brute force adds up every path of each member. Averaged by frame, the first line would lose its character."""
    letters, frames = (4, 5), 4
    chances = np.zeros((2, 3, frames, 6))
    chances[..., [PAD, *letters]] = np.random.default_rng(0).dirichlet([0.6] * 3, (2, 3, frames))
    chances[:, 0][..., [PAD, *letters]] = 0.98, 0.01, 0.01
    for member, frame in ((0, 0), (1, 3)):
        chances[member, 0, frame, [PAD, *letters]] = 0.09, 0.9, 0.01

    def next_token(own, prefix):
        totals = collections.Counter()
        for path in itertools.product((PAD, *letters), repeat=frames):
            text = (*(token for token, _ in itertools.groupby(path) if token != PAD), END)
            if text[: len(prefix)] == prefix:
                totals[text[len(prefix)]] += own[range(frames), path].prod()
        return np.array([totals[token] for token in range(6)]) / totals.total()

    decode = types.SimpleNamespace(max_length=8, beam=1, ctc_weight=0.5)
    config = types.SimpleNamespace(decode=decode, decoding_method="ctc", model=types.SimpleNamespace(guided=False))
    mask = np.ones((3, frames), bool)
    readers = [Reader(None, config, EncoderOutput(None, mask, jnp.log(own + 1e-20))) for own in chances]
    decoded = jax.device_get(jax.jit(lambda: decode_frames(readers, np.ones(3, bool)))())
    assert decoded.tokens[0, :2].tolist() == [4, END] and START not in decoded.tokens
    for line, length in enumerate(decoded.lengths):
        tokens = tuple(decoded.tokens[line, :length].tolist())
        means = np.array([np.mean([next_token(x[line], tokens[:n]) for x in chances], 0) for n in range(length)])
        assert tokens == tuple(means.argmax(1))
        np.testing.assert_allclose(decoded.probabilities[line, :length], means.max(1), rtol=1e-3)


def compare_with_one_member(name, folder):
    config = shrunk(name, folder)
    if config.recipe == "ocr":
        config.decode.method = "joint" if name == "ocr_print" else "attention"
    runs = [jtrain.train(jtrain.get_config(config, {"seed": seed}), folder / str(seed)) for seed in (0, 1)]
    item, keys = sample_input(runs[0])
    first, second = (jtrain.load(folder / seed, overrides=keys) for seed in "01")
    (batch,) = first.examples([item])

    def outputs(*members):
        return jax.jit(first.recipe.infer_ensemble, static_argnums=0)(Members(members), batch)

    alone, twice, mixed, reordered = (
        outputs(first),
        outputs(first, first),
        outputs(first, second),
        outputs(second, first),
    )
    key = next(x for x in ("probabilities", "scores", "confidence", "log_probability", "margin") if x in alone)
    if key == "scores":
        alone, twice, mixed, reordered = ({key: jax.nn.softmax(x[key])} for x in (alone, twice, mixed, reordered))
    np.testing.assert_allclose(twice[key], alone[key], atol=1e-4)
    np.testing.assert_allclose(mixed[key], reordered[key], atol=1e-4)
    assert not np.allclose(mixed[key], alone[key], atol=1e-6, rtol=1e-5)
    ensemble = jtrain.Ensemble([first, second])
    assert "error" not in ensemble.predict(item)[0]
    assert ensemble.evaluate()["count"] > 0


class Members(list):
    """A list that `jit` can take as a constant."""

    def __init__(self, runs):
        super().__init__(jtrain.Member(run.recipe, run.variables) for run in runs)

    __hash__ = object.__hash__
    __eq__ = object.__eq__


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ocr_print", "ocr_vietocr", "clevr_text", "clevr_ref", "layout", "csg_net"])
def test_a_model_twice_is_itself_and_the_members_order_does_not_matter(name, tmp_path, on_devices):
    on_devices(compare_with_one_member, name, tmp_path)
