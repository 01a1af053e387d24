"""Checks on what a recipe returns. A mistake is reported by the method's name, with what it should return."""

import contextlib
import inspect
import linecache
import traceback
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Key, PRNGKeyArray

from jtrain.contract import annotations, nnx_state
from jtrain.contract.initial import traced_init
from jtrain.contract.recipe import Batch, Recipe, Step, Variables
from jtrain.contract.terms import Term, Terms
from jtrain.data.source import Source
from jtrain.errors import InputError, TrainingError
from jtrain.nn.collectives import device_index
from jtrain.runtime.weight_shardings import Annotations
from jtrain.schema.keys import flatten

if TYPE_CHECKING:
    import optax


class AbstractModel(NamedTuple):
    """What is known of the variables that `recipe.init` makes, without computing them."""

    shapes: Variables
    annotations: Annotations


@contextlib.contextmanager
def reporting_user_errors(recipe: type[Recipe]) -> Iterator[None]:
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
    """Check what `training_data` and `validation_data` have returned."""
    hint = ". jtrain.Source.of(dataset) makes one of anything with a length and an index"
    if not isinstance(training, Source):
        _refuse(recipe, "training_data", f"must return a jtrain.Source, not {type(training).__name__}{hint}")
    if not (isinstance(validation, Mapping) and all(isinstance(source, Source) for source in validation.values())):
        _refuse(recipe, "validation_data", 'must return a jtrain.Source for each name, as in {"valid": source}' + hint)


def check_config_is_unchanged(recipe: Recipe, values: Mapping[str, Any]) -> None:
    """Refuse a recipe that has written to its config. The run would not store that, and so could not be opened."""
    for name, value in flatten(recipe.config).items():
        if value != values.get(name):
            raise InputError(
                f"{type(recipe).__name__} has changed its config's {name}. Return what depends on the data from "
                "fit_assets, and read it from self.assets."
            )


def checked_test_source(recipe: Recipe, copy: Recipe, can_read_validation: bool) -> Source:
    """Return the first validation set of a `copy` of the recipe whose `data.valid` names the test data.

    A recipe that ignores `data.valid` would have its validation data scored as test data, so that is refused.
    """
    source, usual = next(iter(copy.validation_data().values()), None), None
    if can_read_validation and copy.config.data.valid != recipe.config.data.valid:
        with contextlib.suppress(InputError, OSError):  # The validation data may be gone.
            usual = next(iter(recipe.validation_data().values()), None)
    if source is None or (usual and _summary(usual) == _summary(source)):
        _refuse(recipe, "validation_data", "gives no other data for data.test. It must read the path in data.valid")
    return source


def _summary(source: Source) -> list[Any]:
    return [source.fingerprint(), *(np.asarray(x).tobytes() for x in source.example(0, None).values())]


def completed_batch(batch: Any) -> Batch:
    """Check a caller's own batch, and add the fields that it may leave out: `mask` and `index`."""
    if not isinstance(batch, Mapping):
        raise InputError(f"A batch must be a dict of arrays, not a {type(batch).__name__}.")
    lengths = {jnp.shape(x)[:1] for x in jax.tree.leaves(dict(batch))}
    if len(lengths) != 1 or () in lengths:
        shapes = jax.tree.map(jnp.shape, dict(batch))
        raise InputError(f"Each array of a batch must have a row for each example, but the shapes are {shapes}.")
    ((rows,),) = lengths
    return {"mask": jnp.ones(rows, bool), "index": device_index() * rows + jnp.arange(rows), **batch}


def init_key(seed: Any) -> PRNGKeyArray:
    """Return the random key that `recipe.init` gets for this seed."""
    # XLA's own generator compiles several times faster than a Threefry call for each parameter.
    return jax.random.key(seed, impl="rbg")


def variable_shapes(recipe: Recipe) -> Variables:
    """Return the shapes of the variables that `recipe.init` makes, without computing them."""
    return abstract_model(recipe).shapes


def abstract_model(recipe: Recipe) -> AbstractModel:
    """Trace `recipe.init`, and check its variables and their annotations."""
    _ = recipe.assets  # Fitting them may run JAX programs, which must not be traced along with `init`.
    _ = recipe.model  # An NNX model holds arrays, which must not be traced either.
    annotated = jax.eval_shape(lambda seed: traced_init(recipe, init_key(seed)), np.uint32(0))
    shapes = _plain_collections(recipe, annotated)
    with flax.linen.logical_axis_rules(recipe.settings.mesh.rules):
        specs = nnx_state.partition_specs(annotated)
    return AbstractModel(shapes, annotations.checked_annotations(shapes, specs, recipe.settings.mesh))


def checked_init(recipe: Recipe, seed: Any) -> Variables:
    """Call `recipe.init`, and return its variables as collections."""
    return _plain_collections(recipe, traced_init(recipe, init_key(seed)))


def _plain_collections(recipe: Recipe, annotated: Any) -> Variables:
    variables = annotations.unboxed(nnx_state.to_collections(annotated))
    if "params" not in (variables if isinstance(variables, Mapping) else ()):
        wanted = "all that the model's own init does, with `params` at the top, or else nnx.state(model)"
        _refuse(recipe, "init", f"must return {wanted}")
    return variables


def checked_optimizer(recipe: Recipe, schedule: "optax.Schedule") -> "optax.GradientTransformation | None":
    """Call `recipe.build_optimizer`, and check what it returns."""
    rule = recipe.build_optimizer(schedule)
    if rule is not None and not (hasattr(rule, "init") and hasattr(rule, "update")):
        _refuse(recipe, "build_optimizer", "must return an Optax transformation, as in optax.adam(schedule)")
    return rule


def checked_refresh(recipe: Recipe, variables: Variables, batch: Batch) -> Variables:
    """Call `recipe.refresh`, and return the collections that it has changed."""
    return nnx_state.changed_collections(recipe.refresh(nnx_state.for_recipe(recipe, variables), batch), variables)


def checked_loss(recipe: Recipe, variables: Variables, batch: Batch, step: Step) -> tuple[Terms, Variables]:
    """Call `recipe.loss`, and check what it returns."""
    result: Any = recipe.loss(nnx_state.for_recipe(recipe, variables, step.key), batch, step)
    if not (isinstance(result, tuple) and len(result) == 2 and all(isinstance(part, Mapping) for part in result)):
        _refuse(recipe, "loss", 'must return its terms and the changed collections, as in {"loss": term}, {}')
    terms, changed = result[0], nnx_state.changed_collections(result[1], variables)
    for name, term in terms.items():
        if not isinstance(term, Term) or jnp.ndim(term.total) or jnp.ndim(term.count):
            _refuse(recipe, "loss", f"must give {name!r} as one sum and one count. Use jtrain.Term.of(values, mask)")
    if step.training and not any(term.weight for term in terms.values()):
        _refuse(recipe, "loss", "returns no term with a weight, so there is nothing to train on")
    for name, collection in changed.items():
        before, after = (jax.tree.map(jnp.shape, tree) for tree in (variables.get(name, {}), collection))
        if name == "params" or before != after:
            _refuse(recipe, "loss", f"may change only collections other than params, in init's shapes; not {name!r}")
    return terms, changed


def checked_infer(
    recipe: Recipe, variables: Variables, batch: Batch, keys: Key[jax.Array, " b"]
) -> dict[str, jax.Array]:
    """Call `recipe.infer`, with each row's random key if it takes them, and check what it returns."""
    options = {"keys": keys} if "keys" in inspect.signature(recipe.infer).parameters else {}
    outputs = recipe.infer(nnx_state.for_recipe(recipe, variables, keys[0]), batch, **options)
    return checked_outputs(recipe, "infer", outputs, batch)


def checked_outputs(recipe: Recipe, method: str, outputs: dict[str, jax.Array], batch: Batch) -> dict[str, jax.Array]:
    if not isinstance(outputs, Mapping):
        _refuse(recipe, method, 'must return arrays by name, as in {"logits": logits}')
    for name, array in outputs.items():
        if (shape := list(getattr(array, "shape", ())))[:1] != [rows := len(batch["mask"])]:
            _refuse(recipe, method, f"gives {name!r} the shape {shape}, but needs a row for each of {rows} examples")
    return outputs


def check_metric(recipe: Recipe, section: str, metric: str, metrics: Mapping[str, float]) -> None:
    """Check that an evaluation has computed the metric that a section of the config names."""
    if metric not in metrics:
        found = ", ".join(name for name in metrics if ":" not in name)
        raise InputError(
            f"{section}.metric is {metric!r}, but {type(recipe).__name__}'s loss and score give only {found}. "
            "Name one of those, or have the recipe compute it. The run is saved."
        )


def _refuse(recipe: Recipe, method: str, fault: str) -> NoReturn:
    raise InputError(f"{type(recipe).__name__}.{method} {fault}.")
