"""`Run`, a trained model."""

import contextlib
import dataclasses
import functools
import logging
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from ml_collections import ConfigDict

from jtrain.config.loading import resolve_config
from jtrain.config.resolved import ResolvedConfig
from jtrain.contract import checks
from jtrain.contract.dataset_recipe import DatasetRecipe
from jtrain.contract.recipe import Row
from jtrain.data.source import Example, Source
from jtrain.data.splits import matches_fingerprint
from jtrain.errors import InputError
from jtrain.evaluation.evaluator import Evaluator
from jtrain.evaluation.prediction import is_file_content
from jtrain.logging_guard import keep_root_logger
from jtrain.runtime import hosts, memory
from jtrain.schema.keys import Role, build_section, flatten
from jtrain.storage import weights
from jtrain.storage.export import write_export
from jtrain.storage.outputs import writing_rows
from jtrain.storage.run_folder import PathLike, RunFolder, RunRecord
from jtrain.storage.weights import Variables, Weights

logger = logging.getLogger(__name__)


class Run:
    """A trained model with its config and assets. `jtrain.train` and `jtrain.load` return one.

    Attributes:
        config: The run's config, with any overrides.
        step: The checkpoint's step, or None for exported or imported weights.

    Example:
        run = jtrain.load("runs/ocr")
        print(run.predict("line.png")[0]["text"], run.evaluate()["cer"])
    """

    def __init__(
        self,
        config: ResolvedConfig,
        record: RunRecord,
        evaluator: Evaluator,
        variables: Variables,
        step: int | None,
        validation: Mapping[str, Source] | None = None,
    ) -> None:
        """`train` passes the `validation` sets that it has already read. Without them, `evaluate` reads them."""
        self._config, self._record, self._evaluator, self._variables = config, record, evaluator, variables
        self._recipe, self._validation = evaluator.recipe, validation
        self.config: ConfigDict = self._recipe.config
        self.step = step
        self._config_lock = threading.Lock()

    @property
    def history(self) -> list[Row]:
        """The rows of the run's metrics.jsonl. An export has none."""
        from jtrain.reporting.logs import read_rows  # Predicting need not import TensorBoard.

        return read_rows(self._recipe.folder) if self._recipe.folder else []

    def _repr_html_(self) -> str:
        """Show the scores and the curves in a notebook."""
        from jtrain.reporting.report import render_cell

        return render_cell(str(self._recipe.folder), self.history, self.step)

    def predict(self, inputs: Any) -> list[Row]:
        """Return the rows that `jtrain predict` prints, for one input or an iterable of them.

        The recipe's page says what an input may be. One that cannot be read gets a row with `error`. Several
        threads may call this at once.
        """
        return list(self.stream(_as_many(inputs)))

    def stream(self, inputs: Iterable[Any]) -> Iterator[Row]:
        """Yield the rows of `predict` as they are ready, without holding all inputs in memory."""
        self._follow_config()
        with checks.reporting_user_errors(type(self._recipe)), memory.explaining("predicting"):
            yield from self._recipe.predict(inputs, functools.partial(self._evaluator.infer, self._variables))

    def warm_up(self, samples: Any = ()) -> None:
        """Compile now, so that `predict` need not, however many inputs it is given.

        Args:
            samples: Inputs to predict, one of each shape that is to come. Only a recipe whose inputs may have any
                shape needs them: see docs/serving.md.
        """
        self._follow_config()
        recipe = self._recipe
        examples = list(recipe.prediction_examples()) if isinstance(recipe, DatasetRecipe) else []

        def infer(given: Sequence[Example]) -> list[Example]:
            examples.extend(given)
            return self._evaluator.infer(self._variables, given)

        with checks.reporting_user_errors(type(recipe)), memory.explaining("predicting"):
            for row in recipe.predict(samples, infer) if (samples := list(_as_many(samples))) else ():
                if "error" in row:
                    raise InputError(f"The sample {row.get('input', '')} {row['error']}")
            if not examples:
                raise InputError("This model's inputs have no fixed shapes. Pass samples of them to warm_up.")
            self._evaluator.warm_up(self._variables, examples)

    def evaluate(
        self, predictions: PathLike | None = None, *, split: Literal["valid", "test"] = "valid"
    ) -> dict[str, float]:
        """Score every example of a split, and return the metrics.

        Args:
            predictions: A file to write each example's result to, as JSON Lines.
            split: "valid" for the validation data, or "test" for `data.test`.
        """
        if split not in ("valid", "test"):
            raise InputError(f"split is {split!r}, but must be valid or test.")
        self._follow_config()
        with keep_root_logger(), checks.reporting_user_errors(type(self._recipe)):
            evaluator, sources = self._test_sets() if split == "test" else (self._evaluator, self._validation_sets())
            with contextlib.ExitStack() as stack:
                write_rows = (
                    stack.enter_context(writing_rows(predictions)) if predictions and hosts.is_first() else None
                )
                evaluation = evaluator.evaluate(self._variables, sources, write_rows=write_rows)
            if isinstance(self._recipe, DatasetRecipe):
                for scored in evaluation.sets.values():
                    hosts.on_first(functools.partial(self._recipe.write_results, *scored))
        return evaluation.metrics

    def weights(self) -> Weights:
        """Return the variables as NumPy arrays, under the paths that an export uses, such as `params/output/kernel`."""
        return weights.by_path(self._evaluator.devices.fetch(self._variables))

    def export(self, folder: PathLike) -> None:
        """Write a folder with all that `jtrain.load` needs, and any programs that run the model without jtrain."""
        self._follow_config()
        target, tensors = RunFolder(folder), self.weights()
        record = dataclasses.replace(self._record, config=self._config.for_saving(), data={})
        write_export(target, record, tensors, self._recipe.programs(tensors))

    def _follow_config(self) -> None:
        """Take up what the user has assigned to `config`, as in `run.config.predict.question = "..."`."""
        with self._config_lock:
            if flatten(self.config) == self._config.values:
                return
            self._config = resolve_config(self.config)
            if isinstance(self._recipe, DatasetRecipe):
                self._recipe.settings = build_section(self._recipe.schema, self._config.values)
            self._evaluator = Evaluator(self._recipe, self._evaluator.devices, self._config.settings.batch_size)

    def _validation_sets(self) -> Mapping[str, Source]:
        if not (sources := self._validation or self._recipe.validation_data()):
            raise InputError("This run has no validation data. Name some with --config.data.valid.")
        stored = {} if self._validation else self._record.data
        for name in sources.keys() & stored.keys():
            if not matches_fingerprint(sources[name], stored[name], self._record.format_version):
                logger.warning("The %s data has changed since training. It may now hold training examples.", name)
        return sources

    def _test_sets(self) -> tuple[Evaluator, Mapping[str, Source]]:
        recipe, data = self._recipe, self._config.settings.data
        has_demo_test = isinstance(recipe, DatasetRecipe) and recipe.has_demo_test and not self._config.training_paths
        # An export of weights trained elsewhere names no data either.
        if not (data.test or (has_demo_test and self.step is not None)):
            raise InputError("This run has no test data. Name some with --config.data.test.")
        if isinstance(recipe, DatasetRecipe):
            source = recipe.test_data()
            recipe.splits.warn_if_seen(source.split)
            return self._evaluator, {"test": source}
        # A user's recipe has no hook for test data, so a copy of it is given `data.test` as its `data.valid`.
        copy = resolve_config(self._config, {"data.valid": data.test}).create_recipe(recipe.assets)
        source = checks.checked_test_source(recipe, copy)
        saved = flatten(self._record.config)
        for name in recipe.validation_path_keys:
            if self._config.values[name] and self._config.values[name] == saved.get(name):
                logger.warning("%s still names validation data. If the test set needs its own, override it.", name)
        return Evaluator(copy, self._evaluator.devices, self._evaluator.batch_size), {"test": source}


def apply_overrides(
    saved: ResolvedConfig, record: RunRecord, overrides: Mapping[str, Any]
) -> tuple[ResolvedConfig, RunRecord]:
    """Return a trained model's config and record with these changes, unless they touch a key that training fixed."""
    config = resolve_config(saved, overrides)
    for name in overrides:
        if config.values[name] != saved.values.get(name) and not config.keys[name].in_eval:
            raise InputError(f"{name} was fixed when the model was trained, and cannot be changed now.")
    if any(path != saved.values[x] for x, path in config.with_role(Role.PATH).items() if not x.startswith("data.test")):
        record = dataclasses.replace(record, data={})  # The user has named other data, so a change is no surprise.
    return config, record


def _as_many(inputs: Any) -> Iterable[Any]:
    is_one = isinstance(inputs, str | np.ndarray | Mapping | os.PathLike) or is_file_content(inputs)
    return inputs if isinstance(inputs, Iterable) and not is_one else [inputs]
