"""Decoding lines into tokens: by CTC, by the attention decoder, or by both jointly."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from jtrain.data.vocabulary import END, PAD, START
from jtrain.nn.decoding import autoregressive, ctc
from jtrain.nn.decoding.autoregressive import Cache, NextScores
from jtrain.nn.decoding.ensembles import mean_decoder
from jtrain.recipes.ocr.config import OcrConfig
from jtrain.recipes.ocr.models.encoders import EncoderOutput, Images, Widths
from jtrain.recipes.ocr.models.model import Recogniser


class Reader(NamedTuple):
    """A model that is bound to its variables, with its config and the lines that it has encoded."""

    model: Recogniser
    config: OcrConfig
    frames: EncoderOutput


def decode(
    model: Recogniser, images: Images, widths: Widths, real: Bool[Array, " b"], config: OcrConfig
) -> autoregressive.Decoded:
    """Encode the images and decode them as `config.decode` says.

    `model` must be bound to its variables. `real` is false on padded rows, which the search does not wait for.
    """
    return decode_frames([Reader(model, config, model.encoder(images, widths, training=False))], real)


def decode_frames(readers: Sequence[Reader], real: Bool[Array, " b"]) -> autoregressive.Decoded:
    """Decode lines that are already encoded, with the first reader's beam and limits.

    Several readers' probabilities are averaged at each token, and not at each frame: two models that agree on a
    character seldom emit it in the same frame.
    """
    _, config, frames = readers[0]
    max_length, beam = config.decode.max_length, config.decode.beam
    if frames.ctc_logits is not None and config.decoding_method == "ctc" and len(readers) == 1:
        return ctc.best_path(frames.ctc_logits, frames.mask, max_length, blank_id=PAD, end_id=END)
    limits = jnp.full(real.shape, max_length)
    if frames.ctc_logits is not None:
        # A line's limit comes from its own width, so that its batch does not matter. The padded width sizes the cache.
        per_frame = 1 if _ctc_weight(config) or config.model.guided else 2
        limits = per_frame * frames.mask.sum(1) + 1
        max_length = jax.core.min_dim(max_length, per_frame * frames.mask.shape[1] + 1)
    next_scores, cache = mean_decoder([_start_decoding(reader, beam, max_length) for reader in readers])
    return autoregressive.search(next_scores, cache, jnp.where(real, limits, 0), max_length, START, END, beam)


def _ctc_weight(config: OcrConfig) -> float:
    return {"ctc": 1, "joint": config.decode.ctc_weight, "attention": 0}[config.decoding_method]


def _start_decoding(reader: Reader, beam: int, max_length: int) -> tuple[NextScores, Cache]:
    model, config, frames = reader
    ctc_weight = _ctc_weight(config)
    emissions = None
    if frames.ctc_logits is not None and (ctc_weight or config.model.guided):
        emissions = ctc.Emissions.of(frames.ctc_logits, frames.mask, PAD)
    next_logits, decoder_cache = None, None
    if config.decoding_method != "ctc":
        next_logits, decoder_cache = model.start_decoding(frames, beam, max_length)

    def next_scores(
        tokens: Int[Array, " rows"], position: Int[Array, ""], cache: Cache
    ) -> tuple[Float[Array, "rows v"], Cache]:
        (decoder_cache, prefixes), centres = cache, None
        if emissions is not None:
            before, latest = jax.tree.map(lambda x: x.reshape(-1, beam, *x.shape[1:]), (prefixes, tokens))
            # The start token is no part of a prefix. With a `cond`, a GPU would wait for the host at every token.
            extended = emissions.extend(before, latest)
            prefixes = jax.tree.map(functools.partial(jnp.where, position == 0), before, extended)
            centres = emissions.expected_next_frames(prefixes).ravel() if config.model.guided else None
        scores = jnp.zeros(())
        if next_logits:
            logits, decoder_cache = next_logits(tokens, position, centres, decoder_cache)
            scores = jax.nn.log_softmax(logits.astype(jnp.float32))
        if emissions is not None and ctc_weight:
            scores = (1 - ctc_weight) * scores + ctc_weight * _as_rows(emissions.next_token_scores(prefixes, END))
        return scores, (decoder_cache, _as_rows(prefixes))

    return next_scores, (decoder_cache, None if emissions is None else _as_rows(emissions.empty_prefixes(beam)))


def _as_rows(hypotheses: Cache) -> Cache:
    """Reshape [lines, beam, ...] to [lines * beam, ...]."""
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), hypotheses)
