"""Scoring and inference: a recipe's pure functions run over data, with the padding taken out again."""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jtrain.core.devices import Devices
from jtrain.core.recipe import TUNED, Recipe, Variables
from jtrain.core.steps import eval_step, infer_step
from jtrain.core.terms import Tally
from jtrain.data.batches import BatchReader, prefetch, stack
from jtrain.data.plan import plan_prediction, plan_single_pass
from jtrain.data.source import Example, Source
from jtrain.runs.pictures import Gallery


class Evaluation(NamedTuple):
    metrics: dict[str, float]
    galleries: list[Gallery]
    results: list[dict[str, Any]]
    tuned: Example


class Evaluator:
    def __init__(self, recipe: Recipe, devices: Devices) -> None:
        self._recipe, self._devices = recipe, devices
        self._eval_step = devices.jit(functools.partial(eval_step, recipe=recipe))
        self._infer = devices.jit(functools.partial(infer_step, recipe=recipe))
        self._read_tuned = devices.jit(lambda variables: variables[TUNED])

    def evaluate(
        self,
        variables: Variables,
        sources: Mapping[str, Source],
        limit: int | None = None,
        draw: bool = False,
        itemise: bool = False,
        tune: bool = False,
    ) -> Evaluation:
        """Score each example of each source once, or `limit` of them. Every host gets the same result."""
        result = Evaluation({}, [], [], self._tuned(variables))
        for position, (name, source) in enumerate(sources.items()):
            tally, outputs = self._pass_over(variables, source, limit)
            if tune and not position:
                result.tuned.update(self._recipe.tune(source, outputs))
            outputs = {index: output | result.tuned for index, output in outputs.items()}
            metrics = tally.means(with_loss_parts=False) | self._recipe.score(source, outputs) | {"count": len(outputs)}
            prefix = f"{name}/" if position else ""
            for key, value in metrics.items():
                result.metrics[prefix * (key in result.metrics) + key] = np.asarray(value).item()
            if itemise:
                label = {"set": name} if len(sources) > 1 else {}
                result.results.extend(label | row for row in self._recipe.results(source, outputs))
            if draw:
                galleries = self._recipe.figures(source, outputs)
                result.galleries.extend(Gallery(prefix + gallery.title, gallery.pictures) for gallery in galleries)
        return result

    def infer(self, variables: Variables, examples: Sequence[Example]) -> list[Example]:
        shapes: dict[tuple, int] = collections.defaultdict(lambda: len(shapes))
        buckets = np.array([shapes[tuple(x.shape for x in example.values())] for example in examples], int)
        outputs: dict[int, Example] = {}
        under_way = []
        for indices, rows in plan_prediction(buckets, self._recipe.config.batch_size):
            share = self._devices.share(rows)
            own = [examples[index] for index in indices[share.start : share.stop]]
            batch = stack(own or [examples[indices[0]]], len(share), real=len(own))
            under_way.append((self._infer(variables, self._devices.put(batch)), indices))
            # Reading the batch before, not this one, leaves the device with work queued.
            if len(under_way) > 1:
                outputs |= _by_index(*under_way.pop(0))
        for answers, indices in under_way:
            outputs |= _by_index(answers, indices)
        tuned = self._tuned(variables)
        return [outputs[index] | tuned for index in range(len(examples))]

    def _tuned(self, variables: Variables) -> Example:
        return jax.device_get(self._read_tuned(variables)) if TUNED in variables else {}

    def _pass_over(self, variables: Variables, source: Source, limit: int | None) -> tuple[Tally, dict[int, Example]]:
        batch_size = self._recipe.config.batch_size
        plan = plan_single_pass(source.buckets(), batch_size, limit)
        tally = Tally()
        outputs: dict[int, Example] = {}
        with prefetch(BatchReader(source, plan, self._devices.share(batch_size)), range(len(plan))) as batches:
            for indices, batch in zip(plan, batches, strict=True):
                terms, answers = self._eval_step(variables, self._devices.put(batch))
                tally.add(jax.device_get(terms))
                outputs |= _by_index(answers, indices)
        return tally, dict(sorted(outputs.items()))


def _by_index(answers: Mapping[str, Any], indices: Sequence[int] | np.ndarray) -> dict[int, Example]:
    """Split a batch's answers into its real rows, which come first."""
    answers = jax.device_get(answers)
    return {int(index): {name: x[row] for name, x in answers.items()} for row, index in enumerate(indices)}
