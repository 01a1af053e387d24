"""Linear and tanh layers under summed squared error."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, PRNGKeyArray

import jtrain
from jtrain.core.inference import infer_in_order
from jtrain.recipes.mlp import data


class Mlp(nn.Module):
    sizes: tuple[int, ...]

    @nn.compact
    def __call__(self, x: Float[Array, "b in"]) -> Float[Array, "b out"]:
        normal = nn.initializers.normal(1)
        for layer, size in enumerate(self.sizes):
            x = nn.Dense(size, kernel_init=normal, bias_init=normal)(jnp.tanh(x) if layer else x)
        return x


class MlpRecipe(jtrain.Recipe):
    defaults: ClassVar = {"data": data.DEFAULTS, "model": {"hidden": [50]}}
    metrics: ClassVar = {"accuracy": "max"}
    fixed_keys = ("data.demo", "data.target", "data.regression")

    def fit_assets(self, inherited: dict[str, Any]) -> dict[str, Any]:
        return inherited or {"columns": data.fit_columns(self.config)}

    @property
    def columns(self) -> data.Columns:
        return data.Columns(**self.assets["columns"])

    def training_data(self) -> jtrain.Source:
        return data.load(self.config, "train", self.columns)

    def validation_data(self) -> dict[str, jtrain.Source]:
        return {"valid": data.load(self.config, "valid", self.columns)}

    def build_model(self) -> Mlp:
        return Mlp((*self.config.model.hidden, self.columns.outputs))

    def init(self, key: PRNGKeyArray) -> dict[str, Any]:
        return dict(self.model.init(key, jnp.zeros((1, len(self.columns.inputs)))))

    def infer(self, variables: dict[str, Any], batch: dict[str, Array]) -> dict[str, Any]:
        return {"y": self.model.apply(variables, batch["x"])}

    def loss(self, variables: dict[str, Any], batch: dict[str, Array], step: jtrain.Step) -> tuple[dict, dict]:
        y = self.infer(variables, batch)["y"]
        terms = {"loss": jtrain.Term.of(jnp.square(y - batch["y"]).sum(1), batch["mask"], summed=True)}
        if self.columns.classes:
            is_right = batch["y"][jnp.arange(len(y)), y.argmax(1)]
            terms["accuracy"] = jtrain.Term.of(is_right, batch["mask"], weight=0)
        return terms, {}

    def predict(self, inputs: Iterable[Any], infer: Any) -> Iterator[dict[str, Any]]:
        rows = data.read_inputs(inputs, self.config, self.columns)
        for name, output in infer_in_order(((name, x if isinstance(x, str) else {"x": x}) for name, x in rows), infer):
            yield {"input": name} | (
                {"error": output} if isinstance(output, str) else self.columns.describe(output["y"])
            )

    def sample_input(self, folder: object) -> str:
        return data.sample_input(self.config)


RECIPE = MlpRecipe
