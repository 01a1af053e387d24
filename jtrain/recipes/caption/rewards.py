"""What self-critical training maximises: CIDEr-D on the device, or a Python scorer through a host callback."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int, Shaped

from jtrain.data.vocabulary import PAD, Vocabulary
from jtrain.errors import InputError
from jtrain.nn.collectives import device_index, gather_rows, sum_over_devices
from jtrain.recipes.caption import spice
from jtrain.recipes.caption.data.captions import RESERVED_WORDS, Words
from jtrain.recipes.caption.metrics import LENGTH_SIGMA, ORDERS, Cider
from jtrain.user_code import import_named


class Reward:
    """Scores generated captions inside the compiled step. `name` is the value of `reinforce.reward`.

    `corpus` holds the captions of each training clip, which give CIDEr its document frequencies.
    """

    def __init__(self, name: str, corpus: list[list[Words]], vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary.extended(word for captions in corpus for caption in captions for word in caption)
        """The references' vocabulary. Words that the model lacks have ids of their own, so `<unk>` matches none."""
        self._name, self._trie, self._scorer = name, None, None
        if name in ("cider", "spider"):
            if len(corpus) < 2:
                raise InputError("The CIDEr reward needs two training clips or more. With one, it is always 0.")
            self._trie = NgramTrie.of([[*map(self.vocabulary.encode, captions)] for captions in corpus])
        if name != "cider":
            self._scorer = spice.score_spice if name == "spider" else import_named("reward", name)
            # Try the scorer here, because inside the compiled step its error would be buried in XLA's.
            examples = [*map(" ".join, corpus[0])]
            self._call_scorer(examples[:1] * 2, [examples] * 2)

    def __call__(
        self,
        tokens: Int[Array, "b t"],
        lengths: Int[Array, " b"],
        references: Int[Array, "b r l"],
        mask: Bool[Array, " b"],
    ) -> Float[Array, " b"]:
        """Return a reward for each row. `lengths` do not count the end token."""
        scores = [cider_on_device(self._trie, tokens, lengths, references)] if self._trie else []
        if self._scorer:
            scores.append(self._score_on_first_device(tokens, lengths, references, mask))
        return jnp.stack(scores).mean(0)

    def _score_on_first_device(self, *arrays: Shaped[Array, "b ..."]) -> Float[Array, " b"]:
        """Call the scorer once for all devices' captions. It may be slow to start, or unsafe to run twice at once."""
        rows, gathered = len(arrays[0]), gather_rows(arrays)
        zeros = jnp.zeros(len(gathered[0]), jnp.float32)
        scores = lax.cond(
            device_index() == 0, lambda: jax.pure_callback(self._on_host, zeros, *gathered), lambda: zeros
        )
        return lax.dynamic_slice_in_dim(sum_over_devices(scores), device_index() * rows, rows)

    def _on_host(self, *arrays: Array) -> Float[np.ndarray, " b"]:
        tokens, lengths, references, mask = map(np.asarray, arrays)

        def to_text(ids: Int[np.ndarray, " t"]) -> str:
            return " ".join(self.vocabulary.to_tokens(ids.tolist(), RESERVED_WORDS))

        scores = np.zeros(len(mask), np.float32)
        if mask.any():
            scores[mask] = self._call_scorer(
                [to_text(ids[:length]) for ids, length in zip(tokens[mask], lengths[mask], strict=True)],
                [[to_text(ids[ids != PAD]) for ids in texts if ids[0] != PAD] for texts in references[mask]],
            )
        return scores

    def _call_scorer(self, candidates: list[str], references: list[list[str]]) -> Float[np.ndarray, " n"]:
        assert self._scorer
        try:
            scores = np.asarray(self._scorer(candidates, references), np.float32)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{self._name}(candidates, references) must return a number for each candidate: {error}"
            ) from error
        if scores.shape != (len(candidates),):
            raise InputError(f"{self._name} returned the shape {list(scores.shape)} for {len(candidates)} candidates.")
        return scores


class NgramTrie(NamedTuple):
    """A corpus's n-grams as a prefix tree in arrays, so that look-ups are exact and need no 64-bit keys.

    Node 0 is the root. The last node stands for every n-gram that the corpus lacks, and has no children.
    """

    tokens: Int[np.ndarray, " nodes"]
    children: Int[np.ndarray, " nodes+1"]
    """Node i's children are the nodes from `children[i]` up to `children[i + 1]`, in the order of their tokens."""
    idfs: Float[np.ndarray, " nodes"]

    @classmethod
    def of(cls, corpus: list[list[list[int]]]) -> "NgramTrie":
        """Build the trie from the reference captions of each clip."""
        cider = Cider(corpus)
        ngrams: list[Any] = sorted(cider.frequencies, key=lambda ngram: (len(ngram), ngram))
        nodes = {ngram: node for node, ngram in enumerate([(), *ngrams])}
        parents = np.array([nodes[ngram[:-1]] for ngram in ngrams])
        return cls(
            np.array([-1, *(ngram[-1] for ngram in ngrams), -1], np.int32),
            np.searchsorted(parents, np.arange(len(nodes) + 2)).astype(np.int32) + 1,
            np.array([0, *map(cider.idf, ngrams), math.log(cider.clips)], np.float32),
        )

    def look_up(self, sentences: Int[Array, "*b t"]) -> Float[Array, "orders *b t"]:
        """Return the inverse document frequency of the n-gram of each order that starts at each position."""
        tokens, children, idfs = map(jnp.asarray, self)
        iterations = int(np.diff(self.children).max()).bit_length()

        def descend(nodes: Int[Array, "*b t"], offset: Int[Array, ""]) -> tuple[Array, Array]:
            wanted, end = jnp.roll(sentences, -offset, axis=-1), children[nodes + 1]

            def bisect(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
                low, high = bounds
                middle = (low + high) // 2
                is_above = (low < high) & (tokens[middle] < wanted)
                return jnp.where(is_above, middle + 1, low), jnp.where(is_above, high, middle)

            found, _ = lax.fori_loop(0, iterations, bisect, (children[nodes], end))
            nodes = jnp.where((found < end) & (tokens[found] == wanted), found, len(tokens) - 1)
            return nodes, idfs[nodes]

        return lax.scan(descend, jnp.zeros(sentences.shape, jnp.int32), jnp.arange(len(ORDERS)))[1]


def cider_on_device(
    trie: NgramTrie, candidates: Int[Array, "b t"], lengths: Int[Array, " b"], references: Int[Array, "b r l"]
) -> Float[Array, " b"]:
    """Return CIDEr-D of each candidate's first `lengths` tokens. A reference that is all padding is ignored."""
    reference_lengths = (references != PAD).sum(-1)
    ours, theirs = (candidates[:, None], lengths[:, None]), (references, reference_lengths)
    own, shared, their_own = (_count_matches(*a, *b) for a, b in ((ours, ours), (ours, theirs), (theirs, theirs)))
    weights, their_weights = (jnp.square(trie.look_up(sentences)) for sentences, _ in (ours, theirs))
    # These sums run over positions, where CIDEr's run over distinct n-grams, so each is divided by its own count.
    overlap = (jnp.minimum(own, shared) * shared * weights / jnp.maximum(own, 1)).sum(-1)
    norms = jnp.sqrt((own * weights).sum(-1) * (their_own * their_weights).sum(-1))
    penalties = jnp.exp(-jnp.square(lengths[:, None] - reference_lengths) / (2 * LENGTH_SIGMA**2))
    similarities = (overlap / jnp.where(norms > 0, norms, 1)).mean(0) * penalties
    return 10 * similarities.sum(-1) / jnp.maximum((reference_lengths > 0).sum(-1), 1)


def _count_matches(
    a: Int[Array, "*#b t"], a_lengths: Int[Array, "*#b"], b: Int[Array, "*#b l"], b_lengths: Int[Array, "*#b"]
) -> Float[Array, "orders *b t"]:
    """Count the occurrences in `b` of the n-gram at each position of `a`. One that runs past the end counts 0."""
    in_a, in_b = jnp.arange(a.shape[-1]) < a_lengths[..., None], jnp.arange(b.shape[-1]) < b_lengths[..., None]
    same = (a[..., :, None] == b[..., None, :]) & in_a[..., :, None] & in_b[..., None, :]
    matches: list[Bool[Array, "*b t l"]] = [same]
    for _ in ORDERS[1:]:
        rest = jnp.pad(matches[-1][..., 1:, 1:], [(0, 0)] * (same.ndim - 2) + [(0, 1)] * 2)
        matches.append(same & rest)
    return jnp.stack(matches).sum(-1, jnp.float32)
