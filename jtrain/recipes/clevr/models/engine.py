"""The execution engine: a stem, a small network for each function, and a classifier."""

import functools
import math
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float

from jtrain.nn.layers.conv import Conv
from jtrain.nn.layers.norm import BatchNorm
from jtrain.recipes.clevr.config import ModelConfig
from jtrain.recipes.clevr.models import executor, layers
from jtrain.recipes.clevr.models.attention import AttentionModules
from jtrain.recipes.clevr.models.layers import FeatureMap, Ids, RowMask
from jtrain.recipes.clevr.models.letter_encoder import EncodedLetters
from jtrain.recipes.clevr.models.row_conv import Layer, RowConv
from jtrain.recipes.clevr.programs import arity

_CPU_LANES = 4


class _StackedLayer(nn.Module):
    """The parameters of one layer of every module, stacked so that a function's id selects its own."""

    modules: int
    inputs: int
    width: int

    @nn.compact
    def __call__(self) -> Layer:
        shapes = {"kernel": (self.inputs, self.width), "bias": (self.width,)}
        return {name: self.param(name, self._initialize, (self.modules, *shape)) for name, shape in shapes.items()}

    def _initialize(self, key: Array, shape: tuple[int, ...]) -> Array:
        """PyTorch's default for weights and biases, which makes a residual block nearly the identity."""
        return jax.random.uniform(key, shape, minval=-1) * self.inputs**-0.5


class Engine(nn.Module):
    """Runs a program on an image (Johnson et al., 2017). It predicts an answer or, for expressions, a mask."""

    functions: tuple[str, ...]
    """The name of each function, by id."""
    answers: int
    settings: ModelConfig
    from_pixels: bool
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self, x: Array, programs: Ids, mask: RowMask, training: bool, letters: EncodedLetters | None = None
    ) -> tuple[Float[Array, "b *pixels classes"], FeatureMap]:
        """Return the logits, and the outermost module's output. `x` holds [b, h, w, c] pixels or features."""
        model, engine = self.settings, self.settings.engine
        uses_attention = engine.modules == "attention"
        x = layers.ConvStem(model.pixels, self.dtype, name="eye")(x, mask, training) if self.from_pixels else x
        for index in range(engine.stem_layers):
            x = Conv(engine.width, (engine.kernel,) * 2, dtype=self.dtype, name=f"stem_{index}")(x)
            if engine.stem_norm:
                x = BatchNorm(name=f"stem_norm_{index}")(x, mask[:, None, None], training=training)
            # Attention modules weigh the stem's last layer linearly, and need both its signs.
            x = x if uses_attention and index + 1 == engine.stem_layers else nn.relu(x)
        if letters:
            x = jnp.concatenate([x, letters.to_feature_map(*x.shape[1:3])], -1)
        if uses_attention:
            attention, summary = AttentionModules(self.functions, engine.width, name="attention")(x, programs)
            x *= attention.reshape(*x.shape[:3], 1).astype(x.dtype)
        else:
            x = self._run_residual_modules(x, programs)
        if model.task == "expressions":
            return layers.MaskHead(model.mask, self.dtype, name="head")(x), x
        if not uses_attention:
            summary = layers.PooledFeatures(model.classifier, self.dtype, name="summary")(x, mask, training)
        return layers.Mlp(self.answers, model.classifier, self.dtype, name="mlp")(summary, mask, training), x

    def _run_residual_modules(self, stem: FeatureMap, programs: Ids) -> FeatureMap:
        engine, arities = self.settings.engine, tuple(map(arity, self.functions))
        width = stem.shape[-1]
        conv = len(arities), engine.kernel**2 * width
        sizes = {"first": conv, "second": conv, "merge": (max(arities.count(2), 1), 2 * width)}
        tables = {name: _StackedLayer(*size, width, name=name)() for name, size in sizes.items()}

        def executing(lanes: int, by_columns: bool) -> Callable[..., FeatureMap]:
            options = executor.Options(arities, RowConv(engine.kernel, by_columns), engine.residual, lanes)
            return functools.partial(executor.execute, options=options)

        # An idle lane costs a CPU real work. An accelerator runs all its rows side by side.
        cpu = executing(math.gcd(len(stem), _CPU_LANES), by_columns=True)
        accelerator = executing(len(stem), by_columns=False)
        return lax.platform_dependent(tables, stem, programs, cpu=cpu, default=accelerator)
