"""The recipe `mlp`: a row of numbers in, and a class or a number out. It uses public names alone."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from jtrain import (
    Assets,
    Batch,
    DatasetRecipe,
    Example,
    Infer,
    InputError,
    Member,
    Outputs,
    Row,
    Step,
    Term,
    Terms,
    Variables,
    Weights,
)
from jtrain.data import NumericTable, Split, read_numeric
from jtrain.recipes.mlp.config import MlpConfig
from jtrain.recipes.mlp.data.dataset import TableDataset, choose_columns
from jtrain.recipes.mlp.data.demo import demo_table
from jtrain.recipes.mlp.data.preprocess import Columns
from jtrain.recipes.mlp.data.source import TableSource
from jtrain.recipes.mlp.models.model import Mlp, move_weights
from jtrain.recipes.mlp.predict import predict_rows


class MlpRecipe(DatasetRecipe[MlpConfig, TableDataset, TableSource]):
    """A multilayer perceptron that is trained on the summed squared error. See docs/mlp.md."""

    schema = MlpConfig
    per_device = True
    metrics: ClassVar = {"accuracy": "max", "rmse": "min"}

    @functools.cached_property
    def columns(self) -> Columns:
        return Columns(**self.assets["columns"])

    def read_dataset(self, name: str, path: str) -> TableDataset:
        return self._select_columns(name, read_numeric(path, self.settings.data.header))

    def demo_dataset(self, name: str) -> TableDataset:
        return self._select_columns(name, demo_table(self.settings.data.demo, name))

    def _select_columns(self, name: str, table: NumericTable) -> TableDataset:
        """Use the columns of a saved run. In a new run, the training table, the config and a warm start decide."""
        data = self.settings.data
        if self.saved_assets:
            return TableDataset(table, self.columns.inputs, self.columns.target, not self.columns.classes)
        if name != "train":
            train = self.splits.dataset("train")
            return TableDataset(table, train.inputs, train.target, train.regression)
        old = Columns(**self.inherited_assets["columns"]) if "columns" in self.inherited_assets else None
        return TableDataset(table, *choose_columns(table, data, old))

    def make_source(self, split: Split[TableDataset]) -> TableSource:
        return TableSource(split, self.columns)

    def build_model(self) -> Mlp:
        return Mlp((*self.settings.model.hidden, len(self.columns.output_keys)))

    def init(self, key: PRNGKeyArray) -> Variables:
        return dict(self.model.init(key, jnp.zeros((1, len(self.columns.inputs)))))

    def loss(self, variables: Variables, batch: Batch, step: Step) -> tuple[Terms, Variables]:
        y = self.infer(variables, batch)["y"]
        terms = {"loss": Term.of(jnp.square(y - batch["y"]).sum(1), batch["mask"], summed=True)}
        if self.columns.classes:
            terms["accuracy"] = Term.of(batch["y"][jnp.arange(len(y)), y.argmax(1)], batch["mask"], weight=0)
        return terms, {}

    def infer(self, variables: Variables, batch: Batch) -> dict[str, Any]:
        return {"y": self.model.apply(variables, batch["x"])}

    def infer_ensemble(self, members: Sequence[Member], batch: Batch) -> dict[str, Any]:
        return {"y": jnp.stack([recipe.infer(variables, batch)["y"] for recipe, variables in members]).mean(0)}

    def score(self, source: TableSource, outputs: Outputs) -> dict[str, float]:
        found, true = np.stack([output["y"] for output in outputs.values()]), source.y[list(outputs)]
        if self.columns.classes:
            return {"accuracy": true[np.arange(len(true)), found.argmax(1)].mean(dtype=float)}
        return {"rmse": np.sqrt(np.square(found - true).mean(dtype=float)) * self.columns.scale[-1]}

    def predict(self, inputs: Iterable[Any], infer: Infer) -> Iterator[Row]:
        return predict_rows(inputs, infer, self.settings.data, self.columns)

    def prediction_examples(self) -> Iterable[Example]:
        return [{"x": self.columns.standardise(np.zeros(len(self.columns.inputs)))}]

    def fit_assets(self, inherited: Assets) -> Assets:
        # Tanh saturates on raw measurements, so a user's table is standardised. The demo's bits need no scaling.
        train = self.splits.train
        old = Columns(**inherited["columns"]) if "columns" in inherited else None
        columns = train.dataset.fit_columns(train.rows, bool(self.settings.data.train), old)
        if not columns.classes and self.settings.checkpoint.metric == "accuracy":
            raise InputError("Regression has no accuracy. Pass --config.checkpoint.metric=loss.")
        return {"columns": columns._asdict()}

    def sample_input(self, folder: object) -> str:
        data = self.settings.data
        return data.valid or data.train or {"xor": "0,1", "fizzbuzz": "15"}[data.demo]

    def adapt_weights(self, weights: Weights, assets: Assets, fresh: Weights) -> Weights:
        old = assets.get("columns")
        return move_weights(weights, fresh, Columns(**old), self.columns) if old else weights


RECIPE = MlpRecipe
