"""From a line's frames to its tokens: by CTC, by the attention decoder, or by both."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int
from ml_collections import ConfigDict

from jtrain.data.vocabulary import END, PAD, START
from jtrain.nn import ctc, decoding
from jtrain.recipes.ocr.defaults import decoding_method, is_compact
from jtrain.recipes.ocr.encoders import Frames
from jtrain.recipes.ocr.model import Recogniser


def search(model: Recogniser, frames: Frames, real: Bool[Array, " b"], config: ConfigDict) -> decoding.Decoded:
    """`model` is bound to its variables."""
    method, max_length, beam = decoding_method(config), config.decode.max_length, config.decode.beam
    if frames.ctc_logits is not None and method == "ctc":
        return ctc.best_path(frames.ctc_logits, frames.mask, max_length, blank_id=PAD, end_id=END)
    limits = jnp.full(real.shape, max_length)
    ctc_weight = config.decode.ctc_weight if method == "joint" else 0
    follows_ctc = ctc_weight > 0 or config.model.guided
    if is_compact(config):
        # A short line need not pay for the widest one's cache. Its own width sets its limit, not its bucket's.
        per_frame = 1 if follows_ctc else 2
        limits = per_frame * frames.mask.sum(1) + 1
        max_length = jax.core.min_dim(max_length, per_frame * frames.mask.shape[1] + 1)
    emissions = None
    if frames.ctc_logits is not None and follows_ctc:
        emissions = ctc.Emissions.of(frames.ctc_logits, frames.mask, PAD)
    next_logits, decoder_cache = model.stepper(frames, beam, max_length)

    def next_scores(
        tokens: Int[Array, " rows"], position: Int[Array, ""], cache: decoding.Cache
    ) -> tuple[Float[Array, "rows v"], decoding.Cache]:
        (decoder_cache, prefixes), centres = cache, None
        if emissions is not None:
            before, latest = jax.tree.map(lambda x: x.reshape(-1, beam, *x.shape[1:]), (prefixes, tokens))
            prefixes = jax.lax.cond(position == 0, lambda: before, lambda: emissions.extend(before, latest))
            centres = emissions.next_frames(prefixes).ravel() if config.model.guided else None
        logits, decoder_cache = next_logits(tokens, position, centres, decoder_cache)
        scores = jax.nn.log_softmax(logits.astype(jnp.float32))
        if emissions is not None and ctc_weight:
            scores = (1 - ctc_weight) * scores + ctc_weight * _as_rows(emissions.next_tokens(prefixes, END))
        return scores, (decoder_cache, _as_rows(prefixes))

    cache = decoder_cache, None if emissions is None else _as_rows(emissions.empty_prefixes(beam))
    limits = jnp.where(real, limits, 0)
    return decoding.search(next_scores, cache, limits, max_length, START, END, beam)


def _as_rows(hypotheses: decoding.Cache) -> decoding.Cache:
    """Merge the axes of lines and of their hypotheses."""
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), hypotheses)
