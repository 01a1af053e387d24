"""The execution engine: a stem, a small network for each function, and a classifier."""

import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from jtrain.nn.conv import Conv
from jtrain.nn.norm import BatchNorm
from jtrain.recipes.clevr import machine
from jtrain.recipes.clevr.attention import AttentionModules
from jtrain.recipes.clevr.layers import (
    ClassifierSpec,
    Eye,
    EyeSpec,
    Maps,
    MaskHead,
    MaskSpec,
    Mlp,
    Rows,
    Summary,
    uniform,
)
from jtrain.recipes.clevr.programs import arity
from jtrain.recipes.clevr.reading import Reading

_CPU_LANES = 4


class EngineSpec(NamedTuple):
    modules: str
    width: int
    stem_layers: int
    stem_norm: bool
    kernel: int
    residual: bool


class _Table(nn.Module):
    """One layer of each of several modules."""

    modules: int
    inputs: int
    width: int

    @nn.compact
    def __call__(self) -> machine.Layer:
        shapes = {"kernel": (self.inputs, self.width), "bias": (self.width,)}
        return {name: self.param(name, uniform(self.inputs), (self.modules, *shape)) for name, shape in shapes.items()}


class Engine(nn.Module):
    functions: tuple[str, ...]
    """By id."""
    answers: int
    spec: EngineSpec
    classifier: ClassifierSpec
    eye_spec: EyeSpec | None
    dtype: DTypeLike = jnp.float32
    mask: MaskSpec | None = None
    """Given this, the engine draws a mask in place of an answer."""

    @nn.compact
    def __call__(
        self, images: Array, programs: Int[Array, "b l"], real: Rows, training: bool, reading: Reading | None = None
    ) -> tuple[Float[Array, "b *pixels classes"], Maps]:
        """Return the logits, and the outermost module's output. `images` are [b, h, w, c] pixels or features."""
        spec, attends = self.spec, self.spec.modules == "attention"
        x = Eye(self.eye_spec, self.dtype, name="eye")(images, real, training) if self.eye_spec else images
        for index in range(spec.stem_layers):
            x = Conv(spec.width, (spec.kernel,) * 2, dtype=self.dtype, name=f"stem_{index}")(x)
            if spec.stem_norm:
                x = BatchNorm(name=f"stem_norm_{index}")(x, real[:, None, None], training=training)
            # Attention modules weigh the stem's last layer linearly, and need both its signs.
            x = x if attends and index + 1 == spec.stem_layers else nn.relu(x)
        if reading:
            x = jnp.concatenate([x, reading.laid_out(*x.shape[1:3])], -1)
        if attends:
            attention, summary = AttentionModules(self.functions, spec.width, name="attention")(x, programs)
            x *= attention.reshape(*x.shape[:3], 1).astype(x.dtype)
        else:
            x = self._through_blocks(x, programs)
        if self.mask:
            return MaskHead(self.mask, self.dtype, name="head")(x), x
        if not attends:
            summary = Summary(self.classifier, self.dtype, name="summary")(x, real, training)
        return Mlp(self.answers, self.classifier, self.dtype, name="mlp")(summary, real, training), x

    def _through_blocks(self, stem: Maps, programs: Int[Array, "b l"]) -> Maps:
        spec, arities = self.spec, tuple(map(arity, self.functions))
        functions, width = len(arities), stem.shape[-1]
        tables = {
            "first": _Table(functions, spec.kernel**2 * width, width, name="first")(),
            "second": _Table(functions, spec.kernel**2 * width, width, name="second")(),
            "merge": _Table(max(arities.count(2), 1), 2 * width, width, name="merge")(),
        }
        layout = machine.Spec(arities, spec.kernel, spec.residual, _lanes(len(stem)))
        return machine.execute(tables, stem, programs, layout)


def _lanes(rows: int) -> int:
    """An idle lane costs a CPU real work. An accelerator wants all rows at once, and so does a batch that is split."""
    return math.gcd(rows, _CPU_LANES) if jax.default_backend() == "cpu" and jax.device_count() == 1 else rows
