"""The CSG recipe, which connects its data, networks and search to the core."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PRNGKeyArray

from jtrain.contract.dataset_recipe import DatasetRecipe
from jtrain.contract.recipe import Assets, Batch, Directions, Infer, Member, Outputs, Rounds, Row, Step
from jtrain.contract.terms import Term, Terms
from jtrain.data.source import Example
from jtrain.data.splits import Split
from jtrain.errors import InputError
from jtrain.nn.collectives import gather_rows, row_keys
from jtrain.recipes.csg import evaluate, figures, language, renderer
from jtrain.recipes.csg.compat.torch_import import convert_csgnet
from jtrain.recipes.csg.config import CsgConfig
from jtrain.recipes.csg.data import demo
from jtrain.recipes.csg.data.dataset import CsgDataset, ShapeDataset, read_dataset
from jtrain.recipes.csg.data.source import CsgSource
from jtrain.recipes.csg.models import decoding
from jtrain.recipes.csg.models.csgnet import CsgNet
from jtrain.recipes.csg.models.matcher import Matcher
from jtrain.recipes.csg.predict import predict
from jtrain.reporting.pictures import Gallery, Picture
from jtrain.storage.outputs import OutputFolder
from jtrain.storage.run_folder import RunFolder
from jtrain.storage.weights import Variables, Weights

BEST = "best_programs"
"""The collection in which self-training keeps each shape's best program so far, and its IoU."""


class CsgRecipe(DatasetRecipe[CsgConfig, CsgDataset, CsgSource]):
    """Predicts a CSG program for a shape.

    Supervised training takes programs, and renders them inside the step to get the inputs. Self-training takes shapes.
    Before each round it decodes them all, and it then trains on the best program that it has found for each.
    """

    schema = CsgConfig
    per_device = True
    host_keys = ("predict.",)
    ensemble_keys = ("data.grid",)
    ensemble_assets = ("vocabulary",)
    metrics: ClassVar[Directions] = dict.fromkeys(("iou", "iou_plus_one", "token_accuracy", "valid_programs"), "max")

    def read_dataset(self, name: str, path: str) -> CsgDataset:
        dataset = read_dataset(path, self.settings.data)
        if name != "train" or isinstance(dataset, ShapeDataset) == self.settings.self_trains:
            return dataset
        if self.settings.self_trains:
            raise InputError(f"{path} has programs, and self-training takes voxel files. Use --config=csg.")
        raise InputError(f"{path} has shapes, and no programs to learn from. Use --config=csg_self_train.")

    def demo_dataset(self, name: str) -> CsgDataset:
        return demo.demo_dataset(name, self.settings)

    @property
    def has_demo_test(self) -> bool:
        return True

    def make_source(self, split: Split[CsgDataset]) -> CsgSource:
        return CsgSource(split)

    def check_start(self) -> None:
        if self.settings.self_trains and not self.settings.init_from:
            raise InputError(
                "Self-training starts from a trained model. Train one on programs first, as in "
                "`jtrain train --config=csg`, and name its run, as in --config.init_from=runs/csg-demo."
            )

    def build_model(self) -> nn.Module:
        model, grid = self.settings.model, self.settings.data.grid
        if model.architecture == "matcher":
            return Matcher(grid, model.embedding, model.decoder_hidden, self.dtype)
        sizes = model.channels, model.embedding, model.decoder_hidden
        return CsgNet(grid, *sizes, model.dropout, self.dtype, self.settings.remat, model.geometric_init)

    def init(self, key: PRNGKeyArray) -> Variables:
        tokens = jnp.array([[0, language.STOP]])
        variables = dict(self.model.init(key, self._render(tokens), jnp.ones(1, bool), tokens, False))
        if self.settings.self_trains:
            count, length = self.assets["shape_count"], self.settings.data.max_tokens + 1
            variables[BEST] = {"tokens": jnp.full((count, length), language.STOP, jnp.int32), "iou": jnp.zeros(count)}
        return variables

    def loss(self, variables: Variables, batch: Batch, step: Step) -> tuple[Terms, Variables]:
        """The negative log-likelihood of each program, up to and including its first STOP, averaged over programs."""
        mask, terms = batch["mask"], {}
        if "tokens" in batch:
            tokens, solids = batch["tokens"], self._render(batch["tokens"])
        elif step.training:
            tokens, iou = (variables[BEST][name][batch["index"]] for name in ("tokens", "iou"))
            key, share = jax.random.fold_in(step.key, 1), self.settings.self_training.real_share
            is_real = jax.vmap(jax.random.bernoulli, (0, None))(row_keys(key, len(iou)), share)
            solids = jnp.where(is_real[:, None, None, None], batch["solid"], self._render(tokens))
            mask, terms = mask & (iou > 0), {"best_program_iou": Term.of(iou, mask, 0)}
        else:  # Validation shapes have no labels, so `score` supplies their loss.
            return {}, {}
        inputs, is_stop = (solids, mask, tokens, step.training), tokens == language.STOP
        scores, changed = self.model.apply(variables, *inputs, rngs={"dropout": step.key}, mutable=["batch_stats"])
        is_label = mask[:, None] & (is_stop.cumsum(1) == is_stop)
        loss = Term.of(-jnp.where(is_label, scores.log_probabilities, 0).sum(1), mask)
        return {"loss": loss, "token_accuracy": Term.of(scores.is_correct, is_label, 0)} | terms, dict(changed)

    def infer(self, variables: Variables, batch: Batch) -> dict[str, Array]:
        return self.infer_ensemble([Member(self, variables)], batch)

    def infer_ensemble(self, members: Sequence[Member], batch: Batch) -> dict[str, Array]:
        config, solids = self.settings.decode, batch["solid"] if "solid" in batch else self._render(batch["tokens"])
        models = [(recipe.model, variables) for recipe, variables in members]
        best = decoding.rerank_by_iou(decoding.decode(models, solids, batch["mask"], config), solids)
        programs = decoding.refine(renderer.to_instructions(best.tokens), solids, config.refine, on_vocabulary=False)
        rendered = renderer.render(programs, self.settings.data.grid)
        return {
            "program": programs,
            "iou": renderer.program_iou(programs, solids),
            "iou_plus_one": renderer.count_voxels(rendered & solids) / (renderer.count_voxels(rendered | solids) + 1),
            "valid": renderer.is_valid(programs[..., 0]),
            "log_probability": best.log_probability,
            "truncated": best.truncated,
        }

    def predict(self, inputs: Iterable[Any], infer: Infer) -> Iterator[Row]:
        folder = OutputFolder(self.settings.predict.output, self.folder) if self.settings.predict.write else None
        return predict(inputs, infer, self.settings.data, folder)

    def prediction_examples(self) -> Iterable[Example]:
        return [{"solid": renderer.pack(np.ones((self.settings.data.grid,) * 3, bool))}]

    def fit_assets(self, inherited: Assets) -> Assets:
        shapes = {"shape_count": len(self.splits.train)} if self.settings.self_trains else {}
        return {"vocabulary": language.token_names()} | shapes

    def score(self, source: CsgSource, outputs: Outputs) -> dict[str, float]:
        return evaluate.score(source, outputs)

    def results(self, source: CsgSource, outputs: Outputs) -> Iterator[Row]:
        return ({"input": source.name(index)} | evaluate.describe(output) for index, output in outputs.items())

    def figures(self, source: CsgSource, outputs: Outputs) -> list[Gallery]:
        return figures.galleries(source, outputs, self.settings.data.grid)

    def picture(self, example: Example) -> Picture:
        return figures.picture(example, self.settings.data.grid)

    def sample_input(self, folder: RunFolder) -> str:
        path = self.settings.data.train
        return path if path and self.settings.self_trains else demo.SAMPLE_PROGRAM

    def adapt_weights(self, weights: Weights, assets: Assets, fresh: Weights) -> Weights:
        """Start with an empty table of best programs, since another run's table is for other shapes."""
        adapted = {path: x for path, x in weights.items() if not path.startswith(BEST)}
        return adapted | {path: x for path, x in fresh.items() if path.startswith(BEST)}

    def rounds(self) -> Rounds | None:
        steps = self.settings.self_training.round_steps
        return Rounds(steps, reset_optimizer=True, stop_early=True) if steps else None

    def refresh(self, variables: Variables, batch: Batch) -> Variables:
        """Decode a batch of shapes, and store each program whose IoU beats that shape's best so far."""
        settings, solids, table = self.settings, batch["solid"], variables[BEST]
        config = dataclasses.replace(settings.decode, max_length=settings.data.max_tokens + 1, grammar=True)
        beams = decoding.decode([(self.model, variables)], solids, batch["mask"], config)
        best = decoding.rerank_by_iou(beams, solids)
        programs = renderer.to_instructions(best.tokens)
        programs = decoding.refine(programs, solids, settings.self_training.refine, on_vocabulary=True)
        new = {"tokens": decoding.to_tokens(programs), "iou": renderer.program_iou(programs, solids)}
        is_better = batch["mask"] & (new["iou"] > table["iou"][batch["index"]])
        # Each device keeps the whole table, so each needs all the new programs.
        rows, new = gather_rows((jnp.where(is_better, batch["index"], len(table["iou"])), new))
        return {BEST: {name: table[name].at[rows].set(new[name], mode="drop") for name in table}}

    def import_weights(self, tensors: Weights) -> Weights:
        if self.settings.model.architecture != "csgnet" or self.settings.self_trains:
            raise InputError("The original's weights are CSGNet's. Import them with --config=csg_net first.")
        return convert_csgnet(tensors, len(self.settings.model.channels))

    def _render(self, tokens: renderer.Tokens) -> renderer.Solids:
        return renderer.render(renderer.to_instructions(tokens), self.settings.data.grid)


RECIPE = CsgRecipe
