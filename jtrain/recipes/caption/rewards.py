"""What self-critical training maximises: CIDEr-D on the device, or a Python scorer through a host callback."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jtrain.data.vocabulary import PAD, Vocabulary
from jtrain.errors import InputError, import_named
from jtrain.recipes.caption import spice
from jtrain.recipes.caption.captions import Clip
from jtrain.recipes.caption.cider import GramTree, cider_on_device
from jtrain.recipes.caption.words import RESERVED_WORDS

Scorer = Callable[[list[str], list[list[str]]], Sequence[float]]


class Reward:
    def __init__(self, name: str, clips: Sequence[Clip], vocabulary: Vocabulary) -> None:
        self.words = vocabulary.extended(word for clip in clips for caption in clip.captions for word in caption)
        """The references' vocabulary. Words that the model lacks have ids of their own, so `<unk>` matches none."""
        self._name = name
        self._tree = self._scorer = None
        if name in ("cider", "spider"):
            if len(clips) < 2:
                raise InputError(
                    "CIDEr weighs a phrase by how few clips have it, so on one training clip it is always 0."
                )
            self._tree = GramTree.of([[*map(self.words.encode, clip.captions)] for clip in clips])
        if name != "cider":
            self._scorer = spice.score_spice if name == "spider" else import_named("reward", name)
            # Inside the compiled step, a scorer's error would be buried in the runtime's.
            examples = [" ".join(caption) for caption in clips[0].captions]
            self._call_scorer(examples[:1] * 2, [examples] * 2)

    def __call__(
        self,
        tokens: Int[Array, "b t"],
        lengths: Int[Array, " b"],
        references: Int[Array, "b r l"],
        real: Bool[Array, " b"],
    ) -> Float[Array, " b"]:
        """`lengths` count words, not the end token."""
        scores = [cider_on_device(self._tree, tokens, lengths, references)] if self._tree else []
        if self._scorer:
            shape = jax.ShapeDtypeStruct(lengths.shape, jnp.float32)
            scores.append(jax.pure_callback(self._on_host, shape, tokens, lengths, references, real))
        return jnp.stack(scores).mean(0)

    def _on_host(self, *arrays: Array) -> Float[np.ndarray, " b"]:
        tokens, lengths, references, real = map(np.asarray, arrays)

        def spell(ids: Int[np.ndarray, " t"]) -> str:
            return " ".join(self.words.spell(ids.tolist(), RESERVED_WORDS))

        scores = np.zeros(len(real), np.float32)
        if real.any():
            scores[real] = self._call_scorer(
                [spell(ids[:length]) for ids, length in zip(tokens[real], lengths[real], strict=True)],
                [[spell(ids[ids != PAD]) for ids in texts if ids[0] != PAD] for texts in references[real]],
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
