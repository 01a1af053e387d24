"""Cross-entropy with scheduled sampling, and the self-critical loss (Rennie et al., 2017)."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, PRNGKeyArray

from jtrain.contract.recipe import Batch, Step
from jtrain.contract.terms import Term, Terms
from jtrain.data.vocabulary import PAD
from jtrain.nn.losses import smoothed_cross_entropy
from jtrain.recipes.caption.config import LossConfig
from jtrain.recipes.caption.models.decoding import BoundModel
from jtrain.recipes.caption.models.encoders import EncoderOutput
from jtrain.recipes.caption.rewards import Reward


def teacher_forcing(settings: LossConfig, progress: Float[Array, ""] | float) -> Float[Array, ""]:
    """Return the probability that a position's input is the true previous word. It falls from 1 with `progress`."""
    is_linear, final = settings.scheduled_sampling == "linear", settings.final_teacher_forcing
    if final is None:
        final = 0.7 if is_linear else 0.01
    return jnp.asarray(1 - (1 - final) * progress if is_linear else final**progress)


def cross_entropy(
    model: BoundModel, encoded: EncoderOutput, batch: Batch, step: Step, key: PRNGKeyArray, settings: LossConfig
) -> Terms:
    """Return the loss and accuracy per token. Scheduled sampling and its random draw apply in training only."""
    targets, terms = batch["targets"], {}
    if step.training and settings.scheduled_sampling:
        probability = teacher_forcing(settings, step.progress)
        is_forced = jax.random.bernoulli(key, probability, targets.shape[1:])
        logits = model.scheduled_sampling(encoded, targets, is_forced)
        terms["teacher_forcing"] = Term(probability, 1.0, weight=0)
    else:
        logits, _ = model.teacher_force(encoded, targets)
    is_token = (targets != PAD) & batch["mask"][:, None]
    return terms | {
        "loss": Term.of(smoothed_cross_entropy(logits, targets, settings.label_smoothing), is_token),
        "token_accuracy": Term.of(logits.argmax(-1) == targets, is_token, weight=0),
    }


def self_critical(
    model: BoundModel, encoded: EncoderOutput, batch: Batch, key: PRNGKeyArray, reward: Reward, temperature: float
) -> Terms:
    """Return the REINFORCE loss of a sampled caption. The baseline is the greedy caption's reward in eval mode."""
    mask, length = batch["mask"], batch["targets"].shape[1]
    sampled = model.sample(encoded, key, length, temperature)
    eval_model = model._replace(variables=lax.stop_gradient(model.variables), key=None)
    greedy = eval_model.search(eval_model.encode(batch)[0], mask, length)
    # One call scores both, since a scorer on the host may be slow to start.
    both = [(x.tokens, x.lengths - ~x.truncated, batch["references"], mask) for x in (sampled, greedy)]
    sampled_reward, baseline = reward(*map(jnp.concatenate, zip(*both, strict=True))).reshape(2, -1)
    return {
        "loss": Term.of((baseline - sampled_reward) * sampled.log_probability, mask),
        "reward": Term.of(sampled_reward, mask, weight=0),
        "greedy_reward": Term.of(baseline, mask, weight=0),
    }
