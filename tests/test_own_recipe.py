"""The code and commands of docs/own-recipe.md, and the mistakes that its reader may make."""

import itertools
import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from PIL import Image
from sklearn.datasets import load_digits

import jtrain
from jtrain.main import main
from tests import every_hook
from tests.support import assert_close, assert_same_bits, finish, latest_weights, rows, start, toy
from tests.toy import Toy

PAGE = (Path(__file__).parents[1] / "docs/own-recipe.md").read_text("utf-8")
CODE, COMMANDS = (re.search(rf"```{kind}\n(.*?)```", PAGE, re.DOTALL)[1] for kind in ("python", "sh"))
NNX = re.search(r"```python\n(from flax import nnx.*?)```", PAGE, re.DOTALL)[1]
NUMBERS = itertools.count()


@pytest.fixture(autouse=True)
def in_a_users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])


def test_the_pages_commands_work_and_the_run_keeps_the_cores_promises(capsys):
    Path("digits.py").write_text(CODE)
    pixels, labels = load_digits(return_X_y=True)
    Image.fromarray(np.uint8(pixels[labels == 7][-1] / 16 * 255).reshape(8, 8)).save("seven.png")
    for command in COMMANDS.splitlines():
        assert main(shlex.split(command)[1:]) == 0
    *table, prediction = capsys.readouterr().out.splitlines()
    assert json.loads(prediction) == {"input": "seven.png", "digit": 7}
    best = [max(row["accuracy"] for row in rows(Path("runs", name), "valid")) for name in ("digits", "larger")]
    cells = {line.split("|")[1].strip(): line.replace("|", " ").split()[-2:] for line in table}
    assert min(best) > 0.88 and [*map(float, cells["accuracy"])] == pytest.approx(best, abs=1e-4)
    assert cells["model.hidden"] == ["64", "256"] and "seed" not in cells
    assert Image.open("compare.png").width > 600 and "accuracy" in Path("runs/digits/report.html").read_text()

    shutil.rmtree(shutil.copytree("runs/digits", "resumed") + "/checkpoints/600")
    jtrain.train("digits.py", "resumed")
    assert_same_bits(latest_weights("resumed"), latest_weights("runs/digits"))
    finish(start("train", "--config=digits.py", "--config.steps=5", "--workdir=two", devices=2))
    assert_close(
        latest_weights("two"), jtrain.train(jtrain.get_config("digits.py", {"steps": 5}), "one").weights(), 1e-3
    )


def test_the_nnx_version_learns_keeps_its_statistics_and_resumes_exactly():
    exec(CODE + NNX, names := {"__name__": "notebook"})
    config = jtrain.default_config(names["NnxDigits"])
    config.update(steps=300, eval_every=150)
    config.optimizer.learning_rate = 0.01
    run = jtrain.train(config, "whole")
    assert run.evaluate()["accuracy"] > 0.88 and run.weights()["batch_stats/norm/mean"].all()
    assert {path.split("/")[0] for path in run.weights()} == {"params", "batch_stats"}

    shutil.rmtree(shutil.copytree("whole", "resumed") + "/checkpoints/300")
    jtrain.train(config, "resumed")
    assert_same_bits(latest_weights("resumed"), latest_weights("whole"))


def test_an_nnx_model_draws_new_numbers_at_each_step_and_in_each_stream():
    class Count(nnx.Variable):
        pass

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.layers = nnx.List([nnx.Dropout(0.5, rngs=rngs) for _ in range(2)])
            self.weight, self.calls = nnx.Param(jnp.ones(4000)), Count(jnp.int32(0))

    class Dropping(Toy):
        def build_model(self):
            return Model(nnx.Rngs(0))

        def init(self, key):
            return nnx.state(self.build_model())

        def loss(self, state, batch, step):
            model = nnx.merge(nnx.graphdef(self.model), state)
            model.calls[...] += 1
            kept = (model.layers[1](model.layers[0](model.weight[...])) > 0) @ model.weight[...]
            return {"loss": jtrain.Term(kept, 1.0)}, nnx.state(model, Count)

    weights = jtrain.train(toy(recipe=Dropping, steps=2, toy__validate=False), "run").weights()
    # A weight stays as it was only if one of two layers has dropped it in each of two steps.
    assert (weights["params/weight"] == 1).mean() == pytest.approx(0.75**2, abs=0.03) and weights["state/calls"] == 2


def test_the_page_uses_only_what_jtrain_exports():
    assert set(re.findall(r"jtrain\.(\w+)", CODE)) <= set(jtrain.__all__) and "from jtrain" not in CODE


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("jnp.zeros((1, 64))", "jnp.zeros((1, 60))", r"in Digits.infer\n.*self.model.apply.*\n.*\(60, 64\)"),
        ("of(losses, ", "of(losses[:, None], ", r"in Digits.loss\n.*\n.*values of \[32, 1\] and a mask of \[32\]"),
        ("self.labels[index])}", "self.label[index])}", r"in Images.example\n.*\nAttributeError"),
        ('jtrain.Term.of(losses, batch["mask"])', "losses.mean()", "Digits.loss must give 'loss' as one sum"),
        ("accuracy}, {}", "accuracy}", "Digits.loss must return its terms and the changed collections"),
        ("accuracy}, {}", "accuracy}, {'stats': losses}", "Digits.loss may change only.*not 'stats'"),
        ('losses, batch["mask"])', 'losses, batch["mask"], 0)', "nothing to train on"),
        ('{"logits": self', '{"mean": jnp.zeros(3), "logits": self', r"Digits.infer gives 'mean' the shape \[3\]"),
        ('"accuracy": accuracy', '"right": accuracy', "'accuracy', but Digits's loss and score give only loss, right"),
        ("(1, 64)))", "(1, 64)))['params']", "Digits.init must return"),
        ("def predict", "def guess", "lacks predict"),
        ('{"valid": Images(slice(1500, None))}', "Images(slice(9))", "Digits.validation_data must return"),
        ("/ 16 + noise)", "/ 16 + noise)[index % 2 :]", r"'pixels': \[63\].*Source.buckets"),
    ],
)
def test_a_mistake_is_reported_in_the_recipes_own_terms(old, new, message, capsys):
    assert old in CODE
    module = f"mistaken_{next(NUMBERS)}"
    Path(f"{module}.py").write_text(CODE.replace(old, new).replace("digits:Digits", f"{module}:Digits"))
    assert main(["train", f"--config={module}.py", "--config.steps=1"]) == 2
    error = capsys.readouterr().err.partition("Error: ")[2]
    assert re.search(message, error) and "site-packages" not in error


def test_a_users_recipe_is_not_told_that_its_data_is_a_demo(messages):
    jtrain.train(toy(steps=0), "run")
    assert "40 training examples" in messages.text and "demo" not in messages.text + Path("run/report.html").read_text()


def test_test_data_goes_through_a_users_validation_data_unless_that_ignores_its_path(messages):
    for name, values in {"train": [1, 2, 3, 4], "valid": [5, 6, 7], "other": [8]}.items():
        Path(f"{name}.json").write_text(json.dumps(values))
    jtrain.train(jtrain.get_config(every_hook.__file__, {"data.test": "test.json"}), "run")
    Path("test.json").write_text("[50, 60, 70]")
    test, valid = jtrain.load("run").evaluate(split="test"), jtrain.load("run").evaluate()
    assert test.items() <= jtrain.load("run", overrides={"data.valid": "test.json"}).evaluate().items()
    assert test["loss"] != valid["loss"] and "still names validation data" in messages.text

    ignoring = jtrain.train(toy(steps=0, data__test="test.json"), "toy")
    with pytest.raises(jtrain.InputError, match=r"Toy.validation_data gives no other data for data.test"):
        ignoring.evaluate(split="test")


class Stateful(Toy):
    """`results` uses what `score` has left on it."""

    def score(self, source, outputs):
        self.scored = len(outputs)
        return {}

    def results(self, source, outputs):
        return [{"scored": self.scored}]


def test_a_recipe_that_writes_to_its_config_is_refused():
    class Writing(Toy):
        def training_data(self):
            self.config.toy.hidden = 3
            return super().training_data()

    with pytest.raises(jtrain.InputError, match=r"Writing has changed its config's toy.hidden"):
        jtrain.train(toy(steps=0, recipe=Writing), "run")


def test_a_recipe_may_keep_state_from_score_to_results():
    jtrain.train(toy(steps=0, recipe=f"{__name__}:Stateful"), "run")
    jtrain.load("run").evaluate("results.jsonl")
    written = [*map(json.loads, Path("results.jsonl").read_text().splitlines())]
    assert written == [{"set": "valid", "scored": 13}, {"set": "other", "scored": 5}]
