"""Mistakes in a recipe, reported in its own terms: which method, which line, and what it should return."""

import contextlib
import linecache
import traceback
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from jtrain.core.recipe import Batch, Recipe, Variables
from jtrain.core.terms import Term
from jtrain.data.source import Source
from jtrain.errors import InputError, TrainingError


@contextlib.contextmanager
def in_own_terms(recipe: type[Recipe]) -> Iterator[None]:
    """Turn an error that has passed through a user's own package into a message that lists only those lines."""
    package = recipe.__module__.partition(".")[0]
    try:
        yield
    except (InputError, TrainingError):
        raise
    except Exception as error:
        lines = [
            f"  {frame.f_code.co_filename}:{line}, in {frame.f_code.co_qualname}\n"
            f"    {linecache.getline(frame.f_code.co_filename, line).strip()}\n"
            for frame, line in traceback.walk_tb(error.__traceback__)
            if frame.f_globals.get("__name__", "").partition(".")[0] == package
        ]
        if package == "jtrain" or not lines:
            raise
        raise InputError(f"{recipe.__name__} has failed at\n{''.join(lines)}{type(error).__name__}: {error}") from error


def check_sources(recipe: Recipe, training: Any, validation: Any) -> None:
    if not isinstance(training, Source):
        _refuse(recipe, "training_data", f"must return a jtrain.Source, not {type(training).__name__}")
    if not (isinstance(validation, Mapping) and all(isinstance(source, Source) for source in validation.values())):
        _refuse(recipe, "validation_data", 'must return a jtrain.Source for each name, as in {"valid": source}')


def check_variables(recipe: Recipe, variables: Any) -> None:
    if not (isinstance(variables, Mapping) and "params" in variables):
        _refuse(recipe, "init", "must return all that the model's own init does, with `params` at the top")


def check_loss(recipe: Recipe, result: Any, variables: Variables, training: bool) -> None:
    if not (isinstance(result, tuple) and len(result) == 2 and all(isinstance(part, Mapping) for part in result)):
        _refuse(recipe, "loss", 'must return its terms and the changed collections, as in {"loss": term}, {}')
    terms, changed = result
    for name, term in terms.items():
        if not isinstance(term, Term) or jnp.ndim(term.total) or jnp.ndim(term.count):
            _refuse(recipe, "loss", f"must give {name!r} as one sum and one count. Use jtrain.Term.of(values, mask)")
    if training and not any(term.weight for term in terms.values()):
        _refuse(recipe, "loss", "returns no term with a weight, so there is nothing to train on")
    for name, collection in changed.items():
        before, after = (jax.tree.map(jnp.shape, tree) for tree in (variables.get(name, {}), collection))
        if name == "params" or before != after:
            _refuse(recipe, "loss", f"may change only collections other than params, in init's shapes; not {name!r}")


def check_answers(recipe: Recipe, answers: Any, batch: Batch) -> None:
    if not isinstance(answers, Mapping):
        _refuse(recipe, "infer", 'must return arrays by name, as in {"logits": logits}')
    for name, array in answers.items():
        if (shape := list(getattr(array, "shape", ())))[:1] != [rows := len(batch["mask"])]:
            _refuse(recipe, "infer", f"gives {name!r} the shape {shape}, but needs a row for each of {rows} examples")


def check_metric(recipe: Recipe, section: str, metrics: Mapping[str, float]) -> None:
    if (metric := recipe.config[section].metric) not in metrics:
        found = ", ".join(name for name in metrics if ":" not in name)
        raise InputError(
            f"{section}.metric is {metric!r}, but {type(recipe).__name__}'s loss and score give only {found}. "
            "Name one of those, or have the recipe compute it. The run is saved."
        )


def _refuse(recipe: Recipe, method: str, fault: str) -> NoReturn:
    raise InputError(f"{type(recipe).__name__}.{method} {fault}.")
