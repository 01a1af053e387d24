"""CIDEr-D on the device, from token ids."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jtrain.data.vocabulary import PAD
from jtrain.recipes.caption.metrics import LENGTH_SIGMA, ORDERS, Cider


class GramTree(NamedTuple):
    """A corpus's n-grams as a prefix tree in arrays, so that look-ups are exact and need no 64-bit keys.

    Node 0 is the root. The last node stands for every n-gram that the corpus lacks, and has no children.
    """

    tokens: Int[np.ndarray, " nodes"]
    children: Int[np.ndarray, " nodes+1"]
    """Node i's children are the nodes from `children[i]` up to `children[i + 1]`, in the order of their tokens."""
    rarities: Float[np.ndarray, " nodes"]

    @classmethod
    def of(cls, corpus: Sequence[Sequence[Sequence[int]]]) -> "GramTree":
        cider = Cider(corpus)
        grams: list[Any] = sorted(cider.frequencies, key=lambda gram: (len(gram), gram))
        nodes = {gram: node for node, gram in enumerate([(), *grams])}
        parents = np.array([nodes[gram[:-1]] for gram in grams])
        return cls(
            np.array([-1, *(gram[-1] for gram in grams), -1], np.int32),
            np.searchsorted(parents, np.arange(len(nodes) + 2)).astype(np.int32) + 1,
            np.array([0, *map(cider.rarity, grams), math.log(cider.clips)], np.float32),
        )

    def look_up(self, sentences: Int[Array, "*b t"]) -> Float[Array, "orders *b t"]:
        """Return the rarity of the n-gram of each order that starts at each position."""
        tokens, children, rarities = map(jnp.asarray, self)
        halvings = int(np.diff(self.children).max()).bit_length()

        def descend(nodes: Int[Array, "*b t"], offset: Int[Array, ""]) -> tuple[Array, Array]:
            wanted, end = jnp.roll(sentences, -offset, axis=-1), children[nodes + 1]

            def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
                low, high = bounds
                middle = (low + high) // 2
                is_above = (low < high) & (tokens[middle] < wanted)
                return jnp.where(is_above, middle + 1, low), jnp.where(is_above, high, middle)

            found, _ = lax.fori_loop(0, halvings, halve, (children[nodes], end))
            nodes = jnp.where((found < end) & (tokens[found] == wanted), found, len(tokens) - 1)
            return nodes, rarities[nodes]

        return lax.scan(descend, jnp.zeros(sentences.shape, jnp.int32), jnp.arange(len(ORDERS)))[1]


def cider_on_device(
    tree: GramTree, candidates: Int[Array, "b t"], lengths: Int[Array, " b"], references: Int[Array, "b r l"]
) -> Float[Array, " b"]:
    """Score each candidate's first `lengths` tokens. References are padded, and one that is all padding is absent."""
    reference_lengths = (references != PAD).sum(-1)
    ours, theirs = (candidates[:, None], lengths[:, None]), (references, reference_lengths)
    own, shared, their_own = (_count_matches(*a, *b) for a, b in ((ours, ours), (ours, theirs), (theirs, theirs)))
    weights, their_weights = (jnp.square(tree.look_up(sentences)) for sentences, _ in (ours, theirs))
    # These sums run over positions, where CIDEr's run over distinct n-grams, so each is divided by its own count.
    overlap = (jnp.minimum(own, shared) * shared * weights / jnp.maximum(own, 1)).sum(-1)
    norms = jnp.sqrt((own * weights).sum(-1) * (their_own * their_weights).sum(-1))
    penalties = jnp.exp(-jnp.square(lengths[:, None] - reference_lengths) / (2 * LENGTH_SIGMA**2))
    similarities = (overlap / jnp.where(norms > 0, norms, 1)).mean(0) * penalties
    return 10 * similarities.sum(-1) / jnp.maximum((reference_lengths > 0).sum(-1), 1)


def _count_matches(
    a: Int[Array, "*#b t"], a_lengths: Int[Array, "*#b"], b: Int[Array, "*#b l"], b_lengths: Int[Array, "*#b"]
) -> Float[Array, "orders *b t"]:
    """Count how often `b` has the n-gram that starts at each position of `a`: never, where that runs past the end."""
    in_a, in_b = jnp.arange(a.shape[-1]) < a_lengths[..., None], jnp.arange(b.shape[-1]) < b_lengths[..., None]
    same = (a[..., :, None] == b[..., None, :]) & in_a[..., :, None] & in_b[..., None, :]
    matches: list[Bool[Array, "*b t l"]] = [same]
    for _ in ORDERS[1:]:
        rest = jnp.pad(matches[-1][..., 1:, 1:], [(0, 0)] * (same.ndim - 2) + [(0, 1)] * 2)
        matches.append(same & rest)
    return jnp.stack(matches).sum(-1, jnp.float32)
