"""CSG program induction: voxels in, a program out."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Literal, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int, PRNGKeyArray
from ml_collections import ConfigDict

from jtrain.core.recipe import Assets, Batch, Infer, Recipe, Rounds, Step, Variables, Weights
from jtrain.core.terms import Term, Terms
from jtrain.core.weights import check_fit
from jtrain.data.source import Example, Source
from jtrain.errors import InputError
from jtrain.recipes.csg import demo, figures, language, prediction, renderer, search
from jtrain.recipes.csg.csgnet import CsgNet
from jtrain.recipes.csg.data import ShapeSource
from jtrain.recipes.csg.defaults import DEFAULTS, check_config
from jtrain.recipes.csg.language import STOP
from jtrain.recipes.csg.matcher import Matcher
from jtrain.recipes.csg.pytorch import convert_csgnet
from jtrain.recipes.csg.sets import CsgSets, CsgSource
from jtrain.recipes.csg.voxels import Framing, Solid
from jtrain.runs.folder import RunFolder
from jtrain.runs.outputs import Outputs
from jtrain.runs.pictures import Gallery, Picture, sample_and_worst

BEST = "best_programs"
"""The collection in which self-training keeps each shape's best program so far, and its IoU."""

_SHAPES_IN_A_GALLERY = 5


class CsgRecipe(Recipe):
    model: CsgNet | Matcher
    defaults = DEFAULTS
    metrics: ClassVar[Mapping[str, Literal["min", "max"]]] = dict.fromkeys(
        ("iou", "iou_plus_one", "token_accuracy", "valid_programs"), "max"
    )
    fixed_keys = ("data.grid", "data.max_tokens")

    def __init__(self, config: ConfigDict, assets: Assets | None = None, inherited: Assets | None = None) -> None:
        super().__init__(config, assets, inherited)
        check_config(config)
        data, self._self_trains = config.data, bool(config.self_training.round_steps)
        self._framing = Framing(data.grid, data.centre, data.fill, data.up)
        self._sets = CsgSets(data, self._framing, wants_shapes=self._self_trains)

    def fit_assets(self, inherited: Assets) -> Assets:
        shapes = {"shape_count": len(self._sets.training())} if self._self_trains else {}
        return {"vocabulary": language.token_names()} | shapes

    def training_data(self) -> CsgSource:
        return self._sets.training()

    def validation_data(self) -> dict[str, Source]:
        source = self._sets.validation()
        return {} if source is None else {"valid": source}

    def build_model(self) -> CsgNet | Matcher:
        model, grid = self.config.model, self.config.data.grid
        if model.architecture == "matcher":
            return Matcher(grid, model.embedding, model.decoder_hidden, self.dtype)
        sizes = tuple(model.channels), model.embedding, model.decoder_hidden
        return CsgNet(grid, *sizes, model.dropout, self.dtype, self.config.remat)

    def init(self, key: PRNGKeyArray) -> Variables:
        tokens = jnp.array([[0, STOP]])
        variables = dict(self.model.init(key, self._render(tokens), jnp.ones(1, bool), tokens, False))
        if self._self_trains:
            count, length = self.assets["shape_count"], self.config.data.max_tokens + 1
            variables[BEST] = {"tokens": jnp.full((count, length), STOP, jnp.int32), "iou": jnp.zeros(count)}
        return variables

    def pretrained(self) -> None:
        if self._self_trains:
            raise InputError(
                "Self-training starts from a trained model. Train one on programs first, as in "
                "`jtrain train --config=csg`, and name its run, as in --config.init_from=runs/csg-demo."
            )

    def loss(self, variables: Variables, batch: Batch, step: Step) -> tuple[Terms, Variables]:
        if "tokens" in batch:
            return self._likelihood(variables, self._render(batch["tokens"]), batch["tokens"], batch["mask"], step)
        if not step.training:
            return {}, {}
        tokens, score = (variables[BEST][name][batch["index"]] for name in ("tokens", "iou"))
        is_real = jax.random.bernoulli(
            jax.random.fold_in(step.key, 1), self.config.self_training.real_share, score.shape
        )
        solids = jnp.where(is_real[:, None, None, None], batch["solid"], self._render(tokens))
        terms, changed = self._likelihood(variables, solids, tokens, batch["mask"] & (score > 0), step)
        return terms | {"best_program_iou": Term.of(score, batch["mask"], 0)}, changed

    def _likelihood(
        self,
        variables: Variables,
        solids: search.Solids,
        tokens: Int[Array, "b t"],
        mask: Bool[Array, " b"],
        step: Step,
    ) -> tuple[Terms, Variables]:
        """The loss is a whole program's, up to its first STOP, averaged over programs."""
        inputs, rngs = (solids, mask, tokens, step.training), {"dropout": step.key}
        reading, changed = self.model.apply(variables, *inputs, rngs=rngs, mutable=["batch_stats"])
        is_stop = tokens == STOP
        is_label = mask[:, None] & (is_stop.cumsum(1) == is_stop)
        loss = Term.of(-jnp.where(is_label, reading.log_probabilities, 0).sum(1), mask)
        return {"loss": loss, "token_accuracy": Term.of(reading.is_likeliest, is_label, 0)}, dict(changed)

    def rounds(self) -> Rounds | None:
        return Rounds(self.config.self_training.round_steps, reset_optimizer=True) if self._self_trains else None

    def refresh(self, variables: Variables, batch: Batch) -> Variables:
        config, solids, table = self.config, batch["solid"], variables[BEST]
        found = self._search(variables, solids, batch["mask"], config.data.max_tokens + 1, grammar=True)
        programs = search.refine(
            renderer.look_up(found.tokens), solids, config.self_training.refine, on_vocabulary=True
        )
        new = {"tokens": search.nearest_tokens(programs), "iou": search.fit(programs, solids)}
        is_better = batch["mask"] & (new["iou"] > table["iou"][batch["index"]])
        rows = jnp.where(is_better, batch["index"], len(table["iou"]))
        return {BEST: {name: table[name].at[rows].set(new[name], mode="drop") for name in table}}

    def infer(self, variables: Variables, batch: Batch) -> dict[str, Array]:
        decode, solids = self.config.decode, batch["solid"] if "solid" in batch else self._render(batch["tokens"])
        found = self._search(variables, solids, batch["mask"], decode.max_length, decode.grammar)
        programs = search.refine(renderer.look_up(found.tokens), solids, decode.refine, on_vocabulary=False)
        drawn = renderer.render(programs, self.config.data.grid)
        return {
            "program": programs,
            "iou": search.fit(programs, solids),
            "iou_plus_one": renderer.count(drawn & solids) / (renderer.count(drawn | solids) + 1),
            "valid": renderer.is_valid(programs[..., 0]),
            "log_probability": found.log_probability,
            "truncated": found.truncated,
        }

    def _search(
        self, variables: Variables, solids: search.Solids, mask: Bool[Array, " b"], length: int, grammar: bool
    ) -> search.Found:
        found = search.beams(self.model, variables, solids, mask, self.config.decode.beam, length, grammar)
        return search.best_fit(found, solids)

    def _render(self, tokens: Int[Array, "b t"]) -> search.Solids:
        return renderer.render(renderer.look_up(tokens), self.config.data.grid)

    def score(self, source: Source, outputs: Mapping[int, Example]) -> dict[str, float]:
        def mean(name: str) -> float:
            return float(np.mean([output[name] for output in outputs.values()], dtype=float))

        # Shapes have no labels, so their loss is that of the programs found for them.
        own_loss = {"loss": -mean("log_probability")} if isinstance(source, ShapeSource) else {}
        return own_loss | {"iou": mean("iou"), "iou_plus_one": mean("iou_plus_one"), "valid_programs": mean("valid")}

    def results(self, source: Source, outputs: Mapping[int, Example]) -> Iterator[dict[str, Any]]:
        return ({"input": cast(CsgSource, source).name(i)} | prediction.describe(x) for i, x in outputs.items())

    def figures(self, source: Source, outputs: Mapping[int, Example]) -> list[Gallery]:
        def draw(index: int) -> Picture:
            program, name = outputs[index]["program"], cast(CsgSource, source).name(index)
            drawn = prediction.render_one(program, self.config.data.grid)
            image = figures.draw_solids({"Input": self._solid(source.example(index, None)), "Output": drawn})
            texts = {"Input": os.path.basename(name), "Output": language.spell(program)}
            return Picture(image, {"IoU": f"{outputs[index]['iou']:.2f}"}, texts)

        return sample_and_worst("shapes", list(outputs), lambda x: float(outputs[x]["iou"]), draw, _SHAPES_IN_A_GALLERY)

    def picture(self, example: Example) -> Picture:
        program = {"Program": language.spell(language.instructions()[example["tokens"]])} if "tokens" in example else {}
        return Picture(figures.draw_solids({"Front and back": self._solid(example)}), program)

    def _solid(self, example: Example) -> Solid:
        if "solid" in example:
            return example["solid"]
        return prediction.render_one(language.instructions()[example["tokens"]], self.config.data.grid)

    def predict(self, inputs: Iterable[Any], infer: Infer) -> Iterator[dict[str, Any]]:
        outputs = Outputs(self.config.predict.output, self.folder) if self.config.predict.write else None
        return prediction.Predictor(self._framing, outputs)(inputs, infer)

    def sample_input(self, folder: RunFolder) -> str:
        return self.config.data.train if self._self_trains and self.config.data.train else demo.SAMPLE

    def import_weights(self, tensors: Weights) -> Weights:
        if self.config.model.architecture != "csgnet" or self._self_trains:
            raise InputError("The original's weights are CSGNet's. Import them with --config=csg_net first.")
        return convert_csgnet(tensors, len(self.config.model.channels))

    def adapt_weights(self, weights: Weights, assets: Assets, fresh: Weights) -> Weights:
        """Another run's table of programs is for other shapes."""
        network = {path: x for path, x in weights.items() if not path.startswith(BEST)}
        table = {path: x for path, x in fresh.items() if path.startswith(BEST)}
        if self._self_trains:
            check_fit(network | table, fresh, self.config.init_from, "Set the model keys to those it was trained with.")
        return network | table


RECIPE = CsgRecipe
