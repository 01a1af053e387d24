"""Networks without programs: LSTM, CNN+LSTM, and CNN+LSTM with stacked attention (Yang et al., 2016)."""

import dataclasses
import functools

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from jtrain.nn.layers.conv import Conv
from jtrain.nn.layers.dropout import Dropout
from jtrain.nn.layers.norm import BatchNorm
from jtrain.recipes.clevr.config import ModelConfig
from jtrain.recipes.clevr.models import layers
from jtrain.recipes.clevr.models.layers import FeatureMap, Ids, RowMask, Vector


class Baseline(nn.Module):
    """Classifies a question's encoding, which the two CNN baselines first combine with the image."""

    words: int
    answers: int
    settings: ModelConfig
    from_pixels: bool
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self, images: Array | None, questions: Ids, mask: RowMask, training: bool
    ) -> Float[Array, "b answers"]:
        """`images` are [b, h, w, c] pixels or features."""
        model = self.settings
        vector = layers.TextEncoder(self.words, model.text, 0, self.dtype, name="encoder").encode(questions, training)
        if images is not None:
            if self.from_pixels:
                images = layers.ConvStem(model.pixels, self.dtype, name="eye")(images, mask, training)
            attends = model.architecture == "cnn_lstm_sa"
            vector = self._attend(vector, images) if attends else self._fuse(vector, images, mask, training)
        vector = Dropout(model.classifier.dropout)(vector, training=training)
        vector = BatchNorm(name="norm")(vector, mask, training=training) if model.classifier.norm else vector
        return layers.Mlp(self.answers, model.classifier, self.dtype, name="mlp")(vector, mask, training)

    def _fuse(self, vector: Vector, x: FeatureMap, mask: RowMask, training: bool) -> Vector:
        """CNN+LSTM: concatenate the question's vector with the pooled features."""
        baseline, classifier = self.settings.baseline, self.settings.classifier

        def layer(x: FeatureMap, name: str) -> FeatureMap:
            x = Conv(baseline.width, dtype=self.dtype, name=f"conv_{name}")(x)
            return BatchNorm(name=f"norm_{name}")(x, mask[:, None, None], training=training)

        if baseline.blocks:
            x = nn.relu(Conv(baseline.width, dtype=self.dtype, name="stem")(x))
        for block in range(baseline.blocks):
            x = nn.relu(x + layer(nn.relu(layer(x, f"{block}_1")), f"{block}_2"))
        pool = layers.PooledFeatures(dataclasses.replace(classifier, norm=False), self.dtype, name="summary")
        return jnp.concatenate([vector, pool(x, mask, training)], -1)

    def _attend(self, vector: Vector, x: FeatureMap) -> Vector:
        """Stacked attention: add the attended features to the question's vector, in several rounds."""
        baseline, dense = self.settings.baseline, functools.partial(nn.Dense, dtype=self.dtype)
        cells = dense(self.settings.text.hidden, name="projection")(x.reshape(len(x), -1, x.shape[-1]))
        for index in range(baseline.rounds):
            keys = dense(baseline.attention, name=f"key_{index}")(cells)
            mixed = jnp.tanh(keys + dense(baseline.attention, name=f"query_{index}")(vector)[:, None])
            weights = nn.softmax(dense(1, name=f"score_{index}")(mixed).astype(jnp.float32), axis=1)
            vector += (weights.astype(cells.dtype) * cells).sum(1)
        return vector
