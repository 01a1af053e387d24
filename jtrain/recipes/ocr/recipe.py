"""The OCR recipe, which connects the parts of this package to the core."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PRNGKeyArray
from ml_collections import ConfigDict

from jtrain.contract.checks import variable_shapes
from jtrain.contract.dataset_recipe import DatasetRecipe
from jtrain.contract.recipe import TUNED, Assets, Batch, Directions, Infer, Member, Outputs, Row, Step
from jtrain.contract.terms import Terms
from jtrain.data.formats.images import encode_png
from jtrain.data.formats.records import Record
from jtrain.data.pipeline.plan import SMALL_BATCH
from jtrain.data.source import Example
from jtrain.data.splits import Split
from jtrain.data.vocabulary import PAD, Vocabulary
from jtrain.errors import InputError
from jtrain.nn.decoding.ctc import likeliest_tokens
from jtrain.nn.decoding.ensembles import log_mean
from jtrain.recipes.ocr import calibration, evaluate, figures, losses, predict
from jtrain.recipes.ocr.compat import jax_export, ppocr_import, torch_import, vietocr_yaml
from jtrain.recipes.ocr.config import PPOCR_HEIGHT, OcrConfig
from jtrain.recipes.ocr.data import loading, mixing
from jtrain.recipes.ocr.data.bidirectional import has_right_to_left
from jtrain.recipes.ocr.data.dataset import LineDataset
from jtrain.recipes.ocr.data.formats.records import as_records
from jtrain.recipes.ocr.data.preprocess import Preprocessor
from jtrain.recipes.ocr.data.source import LineSource, fit_narrowing, fit_steps, fit_stretch
from jtrain.recipes.ocr.data.synthetic import demo, rendered
from jtrain.recipes.ocr.data.tokenizer import Tokenizer
from jtrain.recipes.ocr.models.decoding import Reader, decode_frames
from jtrain.recipes.ocr.models.likelihood import text_log_probability
from jtrain.recipes.ocr.models.model import TOKEN_AXES, Recogniser, build_model, build_ppocr
from jtrain.recipes.ocr.models.ppocr_sizes import SMALL, Sizes
from jtrain.recipes.ocr.models.screen import screen_inputs, screen_logits
from jtrain.reporting.pictures import Gallery, Picture
from jtrain.storage.run_folder import RunFolder
from jtrain.storage.weights import Variables, Weights, by_path, move_rows

_MARGINS = 0.2


class OcrRecipe(DatasetRecipe[OcrConfig, LineDataset, LineSource]):
    """Reads the text in an image of one line.

    Its assets are `vocabulary`, the list of characters, and `stretch`, the factor by which every line is widened.
    A model that takes normalised lines also has `normalise`, the factor by which those are narrowed. It is kept apart
    from `stretch`, so that a program that prepares lines without normalising them gives them their full width.
    One with right-to-left letters has `order`. Unless that is "visual", its tokens are in the labels' own order.
    `tuned` has the first values of that collection, which earlier runs lack. The built-in reader, and any run that
    began from it, has a `screen`. PP-OCRv6 has its sizes in `network`, and in `taught` the characters whose rows of
    the CTC layer are trained.
    """

    schema = OcrConfig
    per_device = True
    model: Recogniser
    host_keys = ("predict.",)
    ensemble_keys = (
        *("data.height", "data.min_width", "data.max_width", "data.width_step", "data.right_to_left"),
        *("data.rotate_tall", "data.trim", "data.straighten", "model.architecture", "model.pools"),
    )
    ensemble_assets = ("vocabulary", "stretch", "normalise", "order")
    metrics: ClassVar[Directions] = {"cer": "min", "wer": "min", "exact": "max", "per_char": "max"}

    def read_dataset(self, name: str, path: str) -> LineDataset:
        paths = [path for path, _ in self.settings.data.sources] if name == "train" else [path]
        parts = [loading.open_dataset(path, self._line_settings, self.image_rules) for path in paths]
        lines = mixing.ConcatenatedLines(parts) if len(parts) > 1 else parts[0]
        return loading.check_rows(lines, name, self.settings, self._given_vocabulary)

    def demo_dataset(self, name: str) -> LineDataset:
        data = self._line_settings.data
        lines = self._renderer.render_split(name) if data.renders else demo.DemoLines(name, data, self.image_rules)
        return loading.check_rows(lines, name, self.settings, self._given_vocabulary)

    @property
    def has_demo_test(self) -> bool:
        return not self._line_settings.data.renders

    @property
    def generates_data(self) -> bool:
        return self.settings.data.renders

    def make_source(self, split: Split[LineDataset]) -> LineSource:
        loading.warn_of_problems(split, self.preprocessor, self.vocabulary)
        return LineSource(self._training_split if split.name == "train" else split, self.preprocessor, self.tokenizer)

    def default_steps(self, source: LineSource) -> int:
        real = self._real_split
        return fit_steps(real.dataset.labels(real.rows), source.texts, self.settings)

    def check_start(self) -> None:
        if self.settings.model.needs_pretrained and not self.settings.init_from:
            raise InputError(
                "The config asks for pretrained weights, and jtrain does not download VietOCR's. Pass their file as "
                "--config.init_from=FILE, or do without them, by --config.model.needs_pretrained=False."
            )

    def build_model(self) -> Recogniser:
        if not self.settings.model.is_ppocr:
            return build_model(self.settings, len(self.vocabulary))
        taught = {PAD, *self.vocabulary.encode(self.assets["taught"])}
        fixed = [token for token in range(len(self.vocabulary)) if token not in taught]
        return build_ppocr(self.settings, Sizes.of(self.assets["network"]), len(self.vocabulary), fixed)

    def init(self, key: PRNGKeyArray) -> Variables:
        model = self.settings.model
        images = jnp.zeros((1, self.settings.data.height, model.stride_x, model.image_channels), jnp.uint8)
        ones = jnp.ones((1, 1), jnp.int32)
        variables = self.model.init(key, images, ones[0], ones, training=False)
        return {**variables, **jax.tree.map(jnp.asarray, self._untuned)}

    def loss(self, variables: Variables, batch: Batch, step: Step) -> tuple[Terms, Variables]:
        return losses.compute_loss(self.model, variables, batch, step, self.settings)

    def infer(self, variables: Variables, batch: Batch) -> dict[str, Array]:
        return self.infer_ensemble([Member(self, variables)], batch)

    def infer_ensemble(self, members: Sequence[Member["OcrRecipe"]], batch: Batch) -> dict[str, Array]:
        """The words' boxes and the warnings come from the first member's frames."""
        readers = []
        for recipe, variables in members:
            model = recipe.model.bind(variables)
            encoded = model.encoder(batch["image"], batch["width"], training=False)
            readers.append(Reader(model, recipe.settings, encoded))
        frames = readers[0].frames
        decoded = decode_frames(readers, batch["mask"])
        outputs = decoded._asdict()
        if frames.ctc_logits is not None and self.settings.has_ctc:
            outputs["frame_tokens"] = jnp.where(frames.mask, likeliest_tokens(frames.ctc_logits), PAD)
        by_ctc = [x.frames.ctc_logits for x in readers if x.config.decoding_method == "ctc"]
        if len(by_ctc) == len(readers):
            of_members = [text_log_probability(x, frames.mask, decoded) for x in by_ctc if x is not None]
            outputs["log_probability"] = log_mean(of_members)
        if "screen" in self.assets:
            screen = {name: np.array(x, np.float32) for name, x in self.assets["screen"].items()}
            outputs["kinds"] = jax.nn.softmax(screen_logits(screen, screen_inputs(frames), frames.mask))
        return outputs

    def predict(self, inputs: Iterable[Any], infer: Infer) -> Iterator[Row]:
        # The `predict` keys may have changed since the preprocessor was made.
        preprocessor = dataclasses.replace(self.preprocessor, config=self._line_settings)
        return predict.predict(inputs, infer, preprocessor, self.tokenizer)

    @property
    def cpu_prediction_batch_size(self) -> int | None:
        if self.settings.model.is_ppocr:
            return 1  # More lines' feature maps would not fit into the processor's cache.
        return SMALL_BATCH if self.settings.model.is_compact else None

    def prediction_examples(self) -> Iterable[Example]:
        return predict.blank_lines(self.preprocessor)

    def fit_assets(self, inherited: Assets) -> Assets:
        data, model = self.settings.data, self.settings.model
        if self._pretrained:
            inherited = {"vocabulary": self._pretrained.characters, "network": self._pretrained.sizes.as_asset()}
        seen = "" if self._given_vocabulary and not model.is_ppocr else self._seen_characters
        if "network" in inherited and not self._has_own_lines:
            seen = ""  # An import takes nothing from the demo.
        if vocabulary := self._given_vocabulary:
            characters = list(vocabulary.tokens)
        else:
            known = inherited.get("vocabulary", [])
            characters = known + Vocabulary(known).missing_from(seen)
        # A warm start must see lines at the scale that its weights were trained on.
        stretch = data.stretch or inherited.get("stretch")
        if not stretch:
            stretch = fit_stretch(self._training_split, self._line_settings) if model.has_ctc_layer else 1.0
        assets = {"vocabulary": characters, "stretch": stretch, TUNED: calibration.DEFAULTS}
        if model.is_ppocr:
            assets |= {"network": inherited.get("network", SMALL.as_asset()), "taught": seen}
        if model.is_compact and "screen" in inherited and len(inherited["screen"]["hidden"]) == model.features + 1:
            assets |= {"screen": inherited["screen"], TUNED: calibration.DEFAULTS | calibration.OF_INHERITED_SCREEN}
        if self._line_settings.data.normalise:
            may_narrow = self.settings.model.is_compact and not (data.stretch or inherited)
            narrowing = fit_narrowing(self._training_split, self._line_settings) if may_narrow else 1.0
            assets["normalise"] = inherited.get("normalise", narrowing)
        if has_right_to_left(characters) and not data.right_to_left:
            assets["order"] = inherited.get("order", "visual")
        return assets

    def score(self, source: LineSource, outputs: Outputs) -> dict[str, float]:
        return evaluate.score(source, outputs)

    def tune(self, source: LineSource, outputs: Outputs) -> Example:
        if TUNED not in self.assets:
            return {}
        values = evaluate.calibrate(source, outputs)
        if "screen_limit" in self.assets[TUNED]:
            values |= calibration.fit_screen_limit([*outputs.values()])
        return values

    def results(self, source: LineSource, outputs: Outputs) -> Iterator[Row]:
        return evaluate.results(source, outputs)

    def figures(self, source: LineSource, outputs: Outputs) -> list[Gallery]:
        return figures.draw_results(source, outputs)

    def picture(self, example: Example) -> Picture:
        return figures.draw_example(example, self.tokenizer)

    def sample_input(self, folder: RunFolder) -> str:
        split = self.splits.valid or self.splits.train
        return folder.write("sample.png", encode_png(split.dataset.image(split.rows[0])))

    def adapt_weights(self, weights: Weights, assets: Assets, fresh: Weights) -> Weights:
        moved = move_rows(weights, fresh, TOKEN_AXES, assets.get("vocabulary", []), self.vocabulary.tokens)
        if self.settings.model.is_ppocr and "network" in assets:
            moved = ppocr_import.start_new_characters(moved, self.vocabulary.tokens, assets["vocabulary"])
        return by_path(self._untuned) | moved

    def initial_weights(self) -> Weights:
        model = self.settings.model
        if model.pretrained and not model.is_ppocr and self._has_own_lines and not self.settings.init_from:
            return torch_import.read_imagenet_vgg(model.pretrained, model.depths, by_path(variable_shapes(self)))
        if not self._pretrained:
            return {}
        shapes = by_path(jax.eval_shape(self.init, jax.random.key(0)))
        zeros = {path: np.zeros(x.shape, x.dtype) for path, x in shapes.items()}
        assets = self.assets | {"vocabulary": self._pretrained.characters}
        return self.adapt_weights(self._pretrained.weights, assets, zeros)

    @property
    def starts_trained(self) -> bool:
        return self._pretrained is not None

    @classmethod
    def translate_config(cls, file: str, content: Mapping[str, Any], overrides: Mapping[str, Any]) -> ConfigDict | None:
        return vietocr_yaml.translate(file, content, overrides)

    @classmethod
    def read_original(cls, source: str) -> tuple[Weights, Mapping[str, Any]] | None:
        if not ppocr_import.names_ppocr(source):
            return None
        sizes, characters, weights = ppocr_import.read_ppocr(source)
        return weights, {"ppocr": {"vocabulary": characters, "network": sizes.as_asset(), "stretch": 1.0}}

    @classmethod
    def translate_checkpoints(cls, notes: Sequence[Mapping[str, Any]]) -> tuple[dict[str, Any], Assets]:
        if "ppocr" in notes[-1]:
            keys = {"model.architecture": "ppocr", "model.pretrained": None, "data.height": PPOCR_HEIGHT}
            return keys, notes[-1]["ppocr"]
        return {}, {"order": "logical"}  # VietOCR does not reorder its labels.

    def import_weights(self, tensors: Weights) -> Weights:
        weights = tensors if self.settings.model.is_ppocr else torch_import.convert_vietocr(tensors, self.settings)
        return weights | by_path(self._untuned)

    def programs(self, weights: Weights) -> Iterator[tuple[str, bytes]]:
        return jax_export.export_programs(self.model, weights, self.settings)

    def records(self) -> dict[str, Iterable[Record]]:
        # Held-out lines stay in `train`. Training on the pack holds out the same ones, by their digests.
        data = self._line_settings.data
        is_packed = {"train": True, "valid": data.valid or not data.train, "test": data.test}
        return {name: as_records(self.splits.usable(name), data) for name in is_packed if is_packed[name]}

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary("".join(self.assets["vocabulary"]))

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.vocabulary, self.assets.get("order") == "visual")

    @functools.cached_property
    def preprocessor(self) -> Preprocessor:
        stretch = self.assets["stretch"] * self.assets.get("normalise", 1)
        return Preprocessor(self._line_settings, stretch, self.image_rules)

    @property
    def _untuned(self) -> Variables:
        """The collection `tuned` before any evaluation, if this run has it."""
        if TUNED not in self.assets:
            return {}
        return {TUNED: {name: np.array(values, np.float32) for name, values in self.assets[TUNED].items()}}

    @property
    def _line_settings(self) -> OcrConfig:
        """The settings, with the defaults that depend on the run. Trained weights get the lines that they know."""
        settings, trained = self.settings, self.saved_assets or self.inherited_assets
        default = "normalise" in trained if trained else settings.model.is_compact
        normalise = default if settings.data.normalise is None else settings.data.normalise
        margins = _MARGINS * normalise if settings.augment.margins is None else settings.augment.margins
        data = dataclasses.replace(settings.data, normalise=normalise)
        return dataclasses.replace(settings, data=data, augment=dataclasses.replace(settings.augment, margins=margins))

    @functools.cached_property
    def _pretrained(self) -> ppocr_import.Pretrained | None:
        """PP-OCRv6's file, if a new run starts from it. The demo needs no download."""
        source = self.settings.model.pretrained if self.settings.model.is_ppocr else None
        is_new = not (self.saved_assets or self.inherited_assets)
        return ppocr_import.read_ppocr(source) if source and is_new and self._has_own_lines else None

    @property
    def _has_own_lines(self) -> bool:
        return bool(self.settings.data.train) or self.settings.data.renders

    @functools.cached_property
    def _seen_characters(self) -> str:
        """The held-out lines' characters are included, so that no held-out line is impossible to read."""
        splits = self.splits.usable("train"), self._training_split
        return "".join(sorted({*"".join(text for split in splits for text in split.dataset.labels(split.rows))}))

    @functools.cached_property
    def _given_vocabulary(self) -> Vocabulary | None:
        """What `data.vocabulary` allows. A saved run keeps what it read then, since a file may have changed."""
        data = self.settings.data
        return self.vocabulary if self.saved_assets and data.vocabulary else data.given_vocabulary()

    @functools.cached_property
    def _renderer(self) -> rendered.Renderer:
        known = set((self.saved_assets or self.inherited_assets).get("vocabulary", ()))
        if self.settings.data.train:
            # A resumed run's vocabulary has the held-out lines' characters, and it must render the same texts.
            for split in (self.splits.usable("train"), self._real_split):
                known.update(*split.dataset.labels(split.rows))
        return rendered.Renderer(self._line_settings.data, self._given_vocabulary, known, self.run_rules)

    @functools.cached_property
    def _real_split(self) -> Split[LineDataset]:
        """The training split, repeated as its weights say, and followed by any lines that a teacher has labelled."""
        data = self.settings.data
        split = mixing.apply_weights(self.splits.train, [weight for _, weight in data.sources])
        if not (data.unlabelled or data.teacher):
            return split
        if not (data.unlabelled and data.teacher and data.train):
            raise InputError("data.unlabelled and data.teacher need each other, and some labelled lines in data.train.")
        from jtrain.recipes.ocr.data.teaching import taught_lines  # Importing a recipe spares OpenCV.

        labelled = [self.splits.dataset(name) for name in ("train", "valid", "test") if getattr(data, name)]
        taught = taught_lines(self._line_settings, self.image_rules, self._given_vocabulary, labelled)
        return mixing.append_taught(split, taught)

    @functools.cached_property
    def _training_split(self) -> Split[LineDataset]:
        """The real lines, followed by any rendered ones."""
        data = self.settings.data
        return self._renderer.mix_into(self._real_split) if data.renders and data.train else self._real_split


RECIPE = OcrRecipe
