"""The random keys of evaluation and prediction, and what is assigned to a loaded run's config."""

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jtrain
import tests.no_curves  # noqa: F401
from tests.support import compilations


class Noise(jtrain.Recipe):
    """Its metric and its prediction are plain draws."""

    defaults: ClassVar = {"steps": 0, "predict": {"temperature": 1.0}, "model": {"width": 1}}

    def training_data(self):
        return jtrain.Source.of([{"x": np.float32(0)}] * 400)

    def validation_data(self):
        return {"valid": self.training_data()}

    def build_model(self):
        return nn.Dense(self.config.model.width)

    def init(self, key):
        return self.model.init(key, jnp.zeros(1))

    def loss(self, variables, batch, step):
        draw = jnp.full(len(batch["mask"]), jax.random.uniform(step.key))
        return {"loss": jtrain.Term.of(draw, batch["mask"])}, {}

    def infer(self, variables, batch, keys):
        return {"draw": self.config.predict.temperature * jax.vmap(jax.random.uniform)(keys)}

    def score(self, source, outputs):
        return {"distinct": len({float(output["draw"]) for output in outputs.values()})}

    def predict(self, inputs, infer):
        for count in inputs:
            yield from ({"draw": float(output["draw"])} for output in infer([{"x": np.float32(0)}] * count))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("noise")
    jtrain.train(jtrain.default_config(f"{__name__}:Noise"), folder)
    return folder


@pytest.mark.parametrize("batch_size", [2, 4])
def test_each_validation_batch_has_its_own_key_in_every_evaluation(folder, batch_size):
    run = jtrain.load(folder, overrides={"batch_size": batch_size})
    metrics = run.evaluate()
    # The mean of 100 uniform draws has a standard deviation of 0.03.
    assert metrics["loss"] == pytest.approx(0.5, abs=0.09) and metrics["distinct"] == 400
    assert run.evaluate() == metrics


def test_each_prediction_has_its_own_key_however_it_is_batched(folder):
    run = jtrain.load(folder)
    together = run.predict([9])
    assert len({row["draw"] for row in together}) == 9
    assert run.predict([1, 3, 5]) == together


def test_an_assigned_key_takes_effect_after_the_first_prediction(folder):
    run = jtrain.load(folder)
    (before,) = run.predict([1])
    run.config.predict.temperature = 3.0
    assert run.predict([1])[0]["draw"] == pytest.approx(3 * before["draw"])


def test_an_assigned_key_that_training_fixed_is_refused_until_it_is_put_back(folder):
    run = jtrain.load(folder)
    run.config.model.width = 2
    with pytest.raises(jtrain.InputError, match=r"model\.width was fixed"):
        run.predict([1])
    run.config.model.width = 1
    assert run.predict([1]) == jtrain.load(folder).predict([1])


def test_an_assigned_relative_path_is_taken_up_once(folder):
    run = jtrain.load(folder)
    run.config.data.valid = "relative.txt"
    run.predict([1])
    with compilations() as compiled:
        run.predict([1])
    assert not compiled
