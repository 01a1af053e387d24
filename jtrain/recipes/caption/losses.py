"""Cross-entropy with scheduled sampling, and the self-critical loss (Rennie et al., 2017)."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, PRNGKeyArray
from ml_collections import ConfigDict

from jtrain.core.recipe import Batch, Step
from jtrain.core.terms import Term, Terms
from jtrain.data.vocabulary import PAD
from jtrain.nn.losses import smoothed_cross_entropy
from jtrain.recipes.caption.encoders import Heard
from jtrain.recipes.caption.rewards import Reward
from jtrain.recipes.caption.writing import Writer

_FINAL_TEACHER_FORCING = {"linear": 0.7, "exponential": 0.01}


def teacher_forcing(settings: ConfigDict, progress: Float[Array, ""] | float) -> Float[Array, ""]:
    """Return the chance that a position is given the true word before it. It starts at 1."""
    kind, final = settings.scheduled_sampling, settings.final_teacher_forcing
    final = _FINAL_TEACHER_FORCING[kind] if final is None else final
    return jnp.asarray(1 - (1 - final) * progress if kind == "linear" else final**progress)


def cross_entropy(writer: Writer, heard: Heard, batch: Batch, step: Step, settings: ConfigDict) -> Terms:
    targets, terms = batch["targets"], {}
    if step.training and settings.scheduled_sampling:
        chance = teacher_forcing(settings, step.progress)
        logits = writer.follow_partly(heard, targets, jax.random.bernoulli(step.key, chance, targets.shape[1:]))
        terms["teacher_forcing"] = Term(chance, 1.0, weight=0)
    else:
        logits, _ = writer.follow(heard, targets)
    is_token = (targets != PAD) & batch["mask"][:, None]
    return terms | {
        "loss": Term.of(smoothed_cross_entropy(logits, targets, settings.label_smoothing), is_token),
        "token_accuracy": Term.of(logits.argmax(-1) == targets, is_token, weight=0),
    }


def self_critical(
    writer: Writer, heard: Heard, batch: Batch, key: PRNGKeyArray, reward: Reward, temperature: float
) -> Terms:
    """Push a sampled caption up by as much as it beats the one that the model would give if it were asked now."""
    real, length = batch["mask"], batch["targets"].shape[1]
    sampled = writer.sample(heard, key, length, temperature)
    critic = dataclasses.replace(writer, variables=lax.stop_gradient(writer.variables), key=None)
    greedy = critic.search(critic.encode(batch["frames"], batch["length"])[0], real, length)
    # One call scores both, since a scorer on the host may be slow to start.
    both = [
        (written.tokens, written.lengths - ~written.truncated, batch["references"], real)
        for written in (sampled, greedy)
    ]
    gained, baseline = reward(*map(jnp.concatenate, zip(*both, strict=True))).reshape(2, -1)
    return {
        "loss": Term.of((baseline - gained) * sampled.log_probability, real),
        "reward": Term.of(gained, real, weight=0),
        "greedy_reward": Term.of(baseline, real, weight=0),
    }
