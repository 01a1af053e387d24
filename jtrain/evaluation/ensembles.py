"""Scoring and predicting with several trained models as one."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

from jax import Array

from jtrain.contract import nnx_state
from jtrain.contract.checks import checked_outputs
from jtrain.contract.per_device import ROWS, per_device
from jtrain.contract.recipe import TUNED, Batch, Member, Recipe, Variables
from jtrain.contract.terms import MetricAccumulator, Terms
from jtrain.errors import InputError
from jtrain.evaluation.evaluator import Evaluator
from jtrain.evaluation.loading import TrainedModel
from jtrain.evaluation.steps import POSITION
from jtrain.runtime.devices import Devices

_MEMBERS = "members"


class EnsembleEvaluator(Evaluator):
    """An evaluator whose variables are those of `joined_variables`."""

    def __init__(self, recipe: Recipe, devices: Devices, batch_size: int, members: Sequence[Recipe]) -> None:
        super().__init__(recipe, devices, batch_size)
        self._members = members
        infer = functools.partial(_infer_step, recipes=members)

        def evaluate(variables: Variables, batch: Batch) -> tuple[Terms, dict[str, Array]]:
            return {}, infer(variables, batch)

        self._eval_step = devices.program(evaluate, (devices.replicated, devices.by_rows))
        self._infer = devices.program(infer, devices.by_rows)

    @classmethod
    def of(cls, members: Sequence[Evaluator]) -> Self:
        first = members[0]
        return cls(first.recipe, first.devices, first.batch_size, [member.recipe for member in members])

    def for_recipe(self, recipe: Recipe) -> Self:
        return self if recipe is self.recipe else type(self)(recipe, self.devices, self.batch_size, self._members)

    def _loss_metrics(self, sums: MetricAccumulator) -> dict[str, float]:
        return {}  # A recipe's loss is that of one model.


def joined_variables(models: Sequence[TrainedModel]) -> Variables:
    """Return all members' variables, and the tuned values of the whole."""
    variables: Variables = {_MEMBERS: [model.variables for model in models]}
    evaluator = models[0].evaluator
    tuned = [evaluator.devices.fetch(model.variables[TUNED]) for model in models if TUNED in model.variables]
    if TUNED in models[0].variables:
        variables |= evaluator.devices.place({TUNED: evaluator.recipe.tune_ensemble(tuned)})
    return variables


def check_members(models: Sequence[TrainedModel]) -> None:
    """Refuse models that cannot be given the same examples, or whose outputs mean different things."""
    first = models[0].evaluator.recipe
    if type(first).infer_ensemble is Recipe.infer_ensemble:
        raise InputError(f"The recipe {first.config.recipe} has no ensembles, since it lacks infer_ensemble.")
    expected = _shared(models[0], first)
    for model in models[1:]:
        found = _shared(model, first)
        differing = [name for name in expected | found if expected.get(name) != found.get(name)]
        if differing:
            listed = "recipe" if "recipe" in differing else ", ".join(differing)
            folder = model.evaluator.recipe.folder
            raise InputError(f"{folder} cannot be in an ensemble with {first.folder}. They differ in: {listed}.")


def _shared(model: TrainedModel, recipe: Recipe) -> dict[str, Any]:
    """Return all that the members must agree on, under the names that a message shows."""
    keys = _starting_with(model.config.values, ("recipe", "mesh.model", *recipe.ensemble_keys))
    assets = _starting_with(model.record.assets, tuple(recipe.ensemble_assets))
    rules = {"the rules of their release for reading images": model.record.rules.images}
    return keys | {f"the asset {name}": x for name, x in assets.items()} | rules


def _starting_with(values: Mapping[str, Any], prefixes: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name.startswith(prefixes)}


def _infer_step(variables: Variables, batch: Batch, *, recipes: Sequence[Recipe]) -> dict[str, Array]:
    def outputs(of_members: Sequence[Variables], batch: Batch) -> dict[str, Array]:
        members = [Member(x, nnx_state.for_recipe(x, own)) for x, own in zip(recipes, of_members, strict=True)]
        fields = {name: x for name, x in batch.items() if name != POSITION}
        return checked_outputs(recipes[0], "infer_ensemble", recipes[0].infer_ensemble(members, fields), fields)

    return per_device(outputs, variables[_MEMBERS], batch, recipe=recipes[0], results=ROWS)
