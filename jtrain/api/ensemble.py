"""`Ensemble`: several trained models that score and predict as one."""

import threading
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from jtrain.api import scoring
from jtrain.api.run import Run
from jtrain.contract import checks
from jtrain.contract.recipe import Row
from jtrain.errors import InputError
from jtrain.evaluation.ensembles import EnsembleEvaluator, check_members, joined_variables
from jtrain.evaluation.scored_sets import Scored, ScoredSets
from jtrain.logging_guard import keep_root_logger
from jtrain.storage.run_folder import PathLike
from jtrain.storage.weights import Variables


class Ensemble:
    """Averages the probabilities of several runs or checkpoints, at each token where they decode.

    The first member's config says which data is read, and how it is decoded and written.

    Example:
        >>> ensemble = jtrain.Ensemble([jtrain.load("runs/xor"), jtrain.load("runs/xor", checkpoint=100)])
        >>> ensemble.predict("0,1")[0]["class"], ensemble.evaluate()["accuracy"]
        ('different', 1.0)
    """

    def __init__(self, members: Iterable[Run]) -> None:
        self.members = tuple(members)
        if not self.members or not all(isinstance(member, Run) for member in self.members):
            raise InputError("An ensemble takes a list of what jtrain.load returns.")
        self._lock = threading.Lock()
        self._made_from: list[Any] = []
        self._current()

    def predict(self, inputs: Any) -> list[Row]:
        """Return a row for each input, as `Run.predict` does."""
        return list(self.stream(scoring.as_many(inputs)))

    def stream(self, inputs: Iterable[Any]) -> Iterator[Row]:
        """Yield the rows of `predict` as they are ready."""
        evaluator, variables = self._current()
        yield from scoring.stream_rows(self.members[0].recipe, evaluator, variables, inputs)

    def evaluate(
        self, predictions: PathLike | None = None, *, split: Literal["valid", "test"] = "valid"
    ) -> dict[str, float]:
        """Score a split, as `Run.evaluate` does. The training loss and its terms are left out."""
        scoring.check_split(split)
        evaluator, variables = self._current()
        with keep_root_logger(), checks.reporting_user_errors(type(evaluator.recipe)):
            scored = self._sets_to_score(split)
            return scoring.score_sets(scored, evaluator.for_recipe(scored.recipe), variables, predictions)

    def _current(self) -> tuple[EnsembleEvaluator, Variables]:
        """Return the evaluator and the variables, made anew if a member's config has changed its own."""
        with self._lock:
            models = [member._trained_model() for member in self.members]
            evaluators = [model.evaluator for model in models]
            if evaluators != self._made_from:
                check_members(models)
                self._evaluator = EnsembleEvaluator.of(evaluators)
                self._variables = joined_variables(models)
                self._made_from = evaluators
            return self._evaluator, self._variables

    def _sets_to_score(self, split: str) -> Scored:
        """Return the first member's sets. An overlap is the largest that any member has with them."""
        first, *others = self.members
        scored = first._sets_to_score(split)
        overlaps = {name: dict(counts) for name, counts in scored.overlaps.items()}
        for member in others:
            model = member._trained_model()
            sets = ScoredSets(model.config, model.record, member.recipe)
            for name, counts in sets.overlaps_with(scored.sources, is_test=split == "test").items():
                overlaps[name] = _larger_counts(overlaps.get(name, {}), counts)
        return scored._replace(overlaps=overlaps)


def _larger_counts(first: dict[str, int], second: dict[str, int]) -> dict[str, int]:
    """A missing count is unknown, so 0 stands only if both have it."""
    larger = {name: max(first.get(name, 0), second.get(name, 0)) for name in first | second}
    return {name: count for name, count in larger.items() if count or (name in first and name in second)}
