"""Networks without programs: LSTM, CNN+LSTM, and CNN+LSTM with stacked attention (Yang et al., 2016)."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from jtrain.nn.conv import Conv
from jtrain.nn.dropout import Dropout
from jtrain.nn.norm import BatchNorm
from jtrain.recipes.clevr.layers import ClassifierSpec, Eye, EyeSpec, Maps, Mlp, Reader, Rows, Summary, TextSpec

Code = Float[Array, "b d"]


class BaselineSpec(NamedTuple):
    blocks: int
    width: int
    attention: int
    rounds: int


class Baseline(nn.Module):
    kind: str
    words: int
    answers: int
    text: TextSpec
    spec: BaselineSpec
    classifier: ClassifierSpec
    eye_spec: EyeSpec | None
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(
        self, images: Array | None, questions: Int[Array, "b t"], real: Rows, training: bool
    ) -> Float[Array, "b answers"]:
        """`images` are [b, h, w, c] pixels or features."""
        code = Reader(self.words, self.text, 0, self.dtype, name="encoder").summarise(questions, training)
        if images is not None:
            x = Eye(self.eye_spec, self.dtype, name="eye")(images, real, training) if self.eye_spec else images
            code = self._attend(code, x) if self.kind == "cnn_lstm_sa" else self._join(code, x, real, training)
        code = Dropout(self.classifier.dropout)(code, training=training)
        code = BatchNorm(name="norm")(code, real, training=training) if self.classifier.norm else code
        return Mlp(self.answers, self.classifier, self.dtype, name="mlp")(code, real, training)

    def _join(self, code: Code, x: Maps, real: Rows, training: bool) -> Code:
        def layer(x: Maps, name: str) -> Maps:
            x = Conv(self.spec.width, dtype=self.dtype, name=f"conv_{name}")(x)
            return BatchNorm(name=f"norm_{name}")(x, real[:, None, None], training=training)

        if self.spec.blocks:
            x = nn.relu(Conv(self.spec.width, dtype=self.dtype, name="stem")(x))
        for block in range(self.spec.blocks):
            x = nn.relu(x + layer(nn.relu(layer(x, f"{block}_1")), f"{block}_2"))
        summary = Summary(self.classifier._replace(norm=False), self.dtype, name="summary")(x, real, training)
        return jnp.concatenate([code, summary], axis=-1)

    def _attend(self, code: Code, x: Maps) -> Code:
        def dense(x: Array, width: int, name: str) -> Array:
            return nn.Dense(width, dtype=self.dtype, name=name)(x)

        cells = dense(x.reshape(len(x), -1, x.shape[-1]), self.text.hidden, "projection")
        for index in range(self.spec.rounds):
            keys = dense(cells, self.spec.attention, f"key_{index}")
            mixed = jnp.tanh(keys + dense(code, self.spec.attention, f"query_{index}")[:, None])
            weights = jax.nn.softmax(dense(mixed, 1, f"score_{index}").astype(jnp.float32), axis=1)
            code += (weights.astype(cells.dtype) * cells).sum(1)
        return code
