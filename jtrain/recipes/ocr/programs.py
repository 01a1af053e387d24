"""A trained recogniser as programs for any batch size and width."""

import importlib.util
import logging
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int, UInt8
from ml_collections import ConfigDict

from jtrain.core.recipe import Variables, Weights
from jtrain.core.weights import as_variables
from jtrain.errors import name_extra
from jtrain.recipes.ocr.defaults import has_ctc, is_compact, strides
from jtrain.recipes.ocr.model import Recogniser
from jtrain.recipes.ocr.search import search

logger = logging.getLogger(__name__)


def build(model: Recogniser, weights: Weights, config: ConfigDict) -> Iterator[tuple[str, bytes]]:
    yield "model.jaxexport", _serialise(model, as_variables(weights), config)
    if not has_ctc(config):
        return
    if importlib.util.find_spec("onnx") is None:
        logger.info("An ONNX model is left out, since it needs %s", name_extra("onnx"))
        return
    from jtrain.recipes.ocr.onnx_graph import compact_ctc

    yield "model.onnx", compact_ctc(weights, config)


def _serialise(model: Recogniser, variables: Variables, config: ConfigDict) -> bytes:
    """Return the encoder and the config's way of decoding as one `jax.export` program, with the weights inside."""
    stride, channels = strides(config)[1], 1 if is_compact(config) else 3

    def read(images: UInt8[Array, "b h w c"], widths: Int[Array, " b"]) -> dict[str, Array]:
        bound = model.bind(jax.tree.map(jnp.asarray, variables))
        # Padding to whole frames lets JAX divide the unknown width exactly.
        padding = (images.shape[2] // stride + 1) * stride - images.shape[2]
        frames = bound.encode(jnp.pad(images, ((0, 0), (0, 0), (0, padding), (0, 0))), widths, training=False)
        return search(bound, frames, widths > 0, config)._asdict()

    batch, width = jax.export.symbolic_shape("batch, width")
    images = jax.ShapeDtypeStruct((batch, config.data.height, width, channels), jnp.uint8)
    widths = jax.ShapeDtypeStruct((batch,), jnp.int32)
    return bytes(jax.export.export(jax.jit(read), platforms=("cpu", "cuda", "tpu"))(images, widths).serialize())
