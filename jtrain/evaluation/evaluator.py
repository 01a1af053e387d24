"""Running a recipe's pure functions over data, in padded batches, and giving back the results of each example."""

import collections
import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jtrain.contract.recipe import TUNED, Outputs, Recipe, Row, Variables
from jtrain.contract.terms import MetricAccumulator
from jtrain.data.pipeline.batches import BatchReader, SmallShares, small_bucket_rows, stack
from jtrain.data.pipeline.plan import Indices, plan_prediction, plan_single_pass, prediction_sizes
from jtrain.data.source import Example, Source
from jtrain.errors import LostInputError, warn_once
from jtrain.evaluation.steps import POSITION, infer_step, terms_and_outputs
from jtrain.reporting.console import counting, showing
from jtrain.reporting.pictures import Gallery
from jtrain.runtime import memory
from jtrain.runtime.compilation.program import Program
from jtrain.runtime.devices import DeviceBatch, Devices
from jtrain.threads import starmap_in_threads

T = TypeVar("T")

Overlaps = Mapping[str, Mapping[str, int]]
"""For each set, by name, the metrics that count its rows which the model has seen."""


def eval_program(recipe: Recipe, devices: Devices) -> Program:
    """Compile `terms_and_outputs`. Each device keeps the outputs of its own rows, for `Devices.fetch`."""
    step = functools.partial(terms_and_outputs, recipe=recipe)
    return devices.model_program(step, (devices.replicated, devices.by_rows))


def infer_program(recipe: Recipe, devices: Devices) -> Program:
    """Compile `infer_step`, whose outputs stay on their devices too."""
    return devices.model_program(functools.partial(infer_step, recipe=recipe), devices.by_rows)


class Evaluation(NamedTuple):
    """What one pass over some sets has found."""

    metrics: dict[str, float]
    sets: dict[str, tuple[Source, Outputs]]
    """Each set, with the outputs that it was scored on."""
    galleries: list[Gallery]
    tuned: Example
    """The values of the collection `tuned` that were used."""


class Evaluator:
    """Holds the compiled programs that score a recipe's model and predict with it."""

    def __init__(self, recipe: Recipe, devices: Devices, batch_size: int) -> None:
        self.recipe, self.devices, self.batch_size = recipe, devices, batch_size
        self._eval_step = eval_program(recipe, devices)
        self._infer = infer_program(recipe, devices)
        # Programs that span devices must start in the same order on each, whichever threads call them.
        self._turn = threading.Lock() if devices.count > 1 else contextlib.nullcontext()

    def for_recipe(self, recipe: Recipe) -> "Evaluator":
        """Return an evaluator of the same model whose hooks are those of `recipe`."""
        return self if recipe is self.recipe else Evaluator(recipe, self.devices, self.batch_size)

    @memory.explaining("evaluating")
    def evaluate(
        self,
        variables: Variables,
        sources: Mapping[str, Source],
        overlaps: Overlaps,
        limit: int | None = None,
        tune: bool = False,
        draw: bool = False,
        write_rows: Callable[[Iterable[Row]], None] | None = None,
        poll: Callable[[], None] = lambda: None,
    ) -> Evaluation:
        """Score each example of each source once, or `limit` of them. Every host gets the same result.

        `overlaps` join the metrics. With `tune`, the recipe first fits its tuned values to the first source. `draw`
        asks for its galleries. `write_rows` is given each set's rows about its examples, one at a time. `poll` is
        called after each batch, and may raise. One set's hooks all run before the next set's.
        """
        result = Evaluation({}, {}, [], self._tuned(variables))
        for name, source in sources.items():
            sums, outputs = self._pass_over(variables, source, limit, poll)
            if tune and not result.sets:
                result.tuned.update(self.recipe.tune(source, outputs))
            outputs = {index: output | result.tuned for index, output in outputs.items()}
            metrics = self._loss_metrics(sums) | self.recipe.score(source, outputs) | {"count": len(outputs)}
            metrics |= overlaps.get(name, {})
            for metric, value in metrics.items():
                result.metrics[f"{name}/{metric}" if metric in result.metrics else metric] = np.asarray(value).item()
            if write_rows:
                label = {"set": name} if len(sources) > 1 else {}
                write_rows(label | row for row in self.recipe.results(source, outputs))
            galleries = self._draw(source, outputs) if draw else []
            for gallery in galleries:
                title = f"{name}/{gallery.title}" if result.sets else gallery.title
                result.galleries.append(Gallery(title, gallery.pictures))
            result.sets[name] = source, outputs
        return result

    def _loss_metrics(self, sums: MetricAccumulator) -> dict[str, float]:
        return sums.means(with_loss_parts=False)

    def single_pass(self, source: Source, limit: int | None = None) -> tuple[BatchReader, list[Indices]]:
        """Return the reader of batches that hold each example once, or `limit` of them, and each batch's examples."""
        plan = plan_single_pass(source.buckets(), self.batch_size, limit)
        small = SmallShares.of(source, small_bucket_rows(source, self.batch_size), self.devices.share)
        skips_bad_rows = bool(self.recipe.config.data.get("skip_bad_rows"))
        return BatchReader(source, plan, self.devices.share(self.batch_size), None, skips_bad_rows, small), plan

    def infer(
        self, variables: Variables, examples: Sequence[Example], lengths: Sequence[int] = (), first: int = 0
    ) -> list[Example]:
        """Return the model's outputs for each example. Examples with the same fields and shapes share batches.

        An example's random key follows from its position, which is counted from `first`.
        """
        examples = [_numbered(example, position) for position, example in enumerate(examples, first)]
        kinds: dict[frozenset, int] = collections.defaultdict(lambda: len(kinds))
        buckets = [kinds[kind_of(example)] for example in examples]

        def put(indices: Indices, rows: int) -> DeviceBatch:
            share = self.devices.share(rows)
            own = [examples[index] for index in indices[share.start : share.stop]]
            return self.devices.put(stack(own or [examples[indices[0]]], len(share), real=len(own)))

        def run(batch: DeviceBatch, indices: Indices) -> dict[int, Example]:
            outputs = self.devices.fetch(self._call(self._infer, variables, batch))
            return _split_rows(outputs, indices, range(len(indices)))

        def compiled_batches() -> Iterator[tuple[DeviceBatch, Indices]]:
            """This thread compiles, since it has the caller's JAX settings, and can be interrupted."""
            for indices, rows in plan:
                self._compile(self._infer, variables, batch := put(indices, rows))
                yield batch, indices

        order = np.argsort(lengths, stable=True) if lengths else np.arange(len(examples))
        in_order = plan_prediction(np.array(buckets, int)[order], self._prediction_size)
        plan = [(order[positions], rows) for positions, rows in in_order]
        # Two batches at a time keep an accelerator's queue full, and a CPU's cores busy through a search's small steps.
        # But several hosts must all take the batches in the same order.
        if len(plan) > 1 and jax.process_count() == 1:
            results = starmap_in_threads(run, compiled_batches(), threads=2)
        else:
            results = itertools.starmap(run, compiled_batches())
        outputs = {index: output for rows in results for index, output in rows.items()}
        tuned = self._tuned(variables)
        return [outputs[index] | tuned for index in range(len(examples))]

    def warm_up(self, variables: Variables, examples: Iterable[Example]) -> None:
        """Compile all that `infer` needs for any number of examples of these shapes."""
        for example in {kind_of(example): example for example in examples}.values():
            for rows in prediction_sizes(self._prediction_size):
                batch = self.devices.put(stack([_numbered(example, 0)], len(self.devices.share(rows)), real=1))
                jax.block_until_ready(self._call(self._infer, variables, batch))

    @property
    def _prediction_size(self) -> int:
        most = self.recipe.cpu_prediction_batch_size if self.devices.are_cpus else None
        return min(self.batch_size, most or self.batch_size)

    def _call(self, program: Program, variables: Variables, batch: DeviceBatch) -> Any:
        self._compile(program, variables, batch)
        with self._turn:
            return program(variables, batch)

    def _compile(self, program: Program, variables: Variables, batch: DeviceBatch) -> None:
        if not program.is_ready(batch):
            with showing("Compiling"):
                program.compile(variables, batch)

    def _tuned(self, variables: Variables) -> Example:
        return self.devices.fetch(variables[TUNED]) if TUNED in variables else {}

    def _draw(self, source: Source, outputs: Outputs) -> list[Gallery]:
        try:
            return self.recipe.figures(source, outputs)
        except LostInputError as error:  # Scoring may not have needed the file, thanks to the cache.
            warn_once(f"{error} The report has no pictures.")
            return []

    def _pass_over(
        self, variables: Variables, source: Source, limit: int | None, poll: Callable[[], None]
    ) -> tuple[MetricAccumulator, Outputs]:
        reader, plan = self.single_pass(source, limit)
        workers = self.recipe.config.data.workers
        sums = MetricAccumulator()
        outputs: dict[int, Example] = {}

        def start(indices: Indices, batch: DeviceBatch) -> tuple[Indices, Any]:
            terms, batch_outputs = self._call(self._eval_step, variables, batch)
            return indices, self.devices.start_fetching((terms, batch_outputs, batch["mask"]))

        with (
            counting("Evaluating", sum(map(len, plan))) as advance,
            reader.prefetch(range(len(plan)), workers, self.devices.put, self.devices.puts_ahead) as batches,
        ):
            started = itertools.starmap(start, zip(plan, batches, strict=True))
            for indices, results in _one_late(started):
                terms, batch_outputs, mask = jax.device_get(results)
                sums.add(terms)
                outputs |= _split_rows(batch_outputs, indices, np.flatnonzero(mask))
                advance(len(indices))
                poll()
        return sums, dict(sorted(outputs.items()))


def _split_rows(outputs: Mapping[str, np.ndarray], indices: Indices, rows: Iterable[int]) -> dict[int, Example]:
    """Return the outputs in these rows of a batch, by the index of each row's example."""
    return {int(indices[row]): {name: x[row] for name, x in outputs.items()} for row in rows}


def _one_late(items: Iterator[T]) -> Iterator[T]:
    """Yield each item once the next has been made, so that the device works on that one while the host is busy."""
    waiting = collections.deque[T]()
    for item in items:
        waiting.append(item)
        if len(waiting) > 1:
            yield waiting.popleft()
    yield from waiting


def _numbered(example: Example, position: int) -> Example:
    return {**example, POSITION: np.array(position, np.uint32)}


def kind_of(example: Example) -> frozenset:
    """Return what examples must share to be in one batch: their fields and shapes."""
    return frozenset((name, np.shape(x)) for name, x in example.items())
