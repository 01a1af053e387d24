"""Cross-entropy on programs and on answers, and REINFORCE between the two (Williams, 1992)."""

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Bool, Float, PRNGKeyArray
from ml_collections import ConfigDict

from jtrain.core.recipe import Batch, Step, Variables
from jtrain.core.terms import Term, Terms
from jtrain.data.vocabulary import PAD
from jtrain.nn.collectives import sum_over_devices
from jtrain.recipes.clevr.defaults import trains_generator
from jtrain.recipes.clevr.model import Reasoner

REINFORCE = "reinforce"
"""The collection that holds the moving mean of the reward."""


def on_programs(model: Reasoner, variables: Variables, batch: Batch, key: PRNGKeyArray | None) -> Terms:
    logits = model.programmer(variables, key).follow(batch["question"], batch["program"][:, :-1])
    targets = batch["program"][:, 1:]
    is_token = (targets != PAD) & batch["mask"][:, None]
    return {
        "loss": Term.of(optax.softmax_cross_entropy_with_integer_labels(logits, targets), is_token),
        "token_accuracy": Term.of(logits.argmax(-1) == targets, is_token, weight=0),
    }


def on_answers(
    model: Reasoner, variables: Variables, batch: Batch, step: Step, config: ConfigDict
) -> tuple[Terms, Variables]:
    """A generator's programs are sampled in training, even a frozen one's, and decoded in evaluation."""
    real, length, sampled = batch["mask"], config.decode.max_length, None
    answer_key, program_key, sampling_key = jax.random.split(step.key, 3)
    if model.generator and step.training:
        programmer = model.programmer(variables, program_key if trains_generator(config) else None)
        sampled = programmer.sample(batch["question"], sampling_key, length, config.reinforce.temperature)
        ids = sampled.tokens
    elif model.generator:
        ids = model.programmer(variables).search(batch["question"], real, length, config.decode.beam).tokens
    else:
        ids = batch["program" if model.engine else "question"]
    # What is frozen keeps its BatchNorm statistics.
    is_learning = step.training and (config.train.engine if model.engine else not config.train.encoder_only)
    logits, changed = model.answer(variables, batch, ids, answer_key if is_learning else None)
    changed = dict(changed)
    terms = {"answer_loss": Term.of(optax.softmax_cross_entropy_with_integer_labels(logits, batch["answer"]), real)}
    if not step.training:
        return terms, changed
    is_right = logits.argmax(-1) == batch["answer"]
    if not (sampled and trains_generator(config)):
        return {"loss": terms["answer_loss"], "accuracy": Term.of(is_right, real, weight=0)}, changed
    policy, baseline = reinforce(
        sampled.log_probability, is_right, real, variables[REINFORCE]["reward"]["baseline"], config.reinforce.decay
    )
    return terms | policy, changed | {REINFORCE: {"reward": {"baseline": baseline}}}


def reinforce(
    log_probability: Float[Array, " b"],
    rewards: Float[Array, " b"],
    real: Bool[Array, " b"],
    baseline: Float[Array, ""],
    decay: float,
) -> tuple[Terms, Float[Array, ""]]:
    """As in the original, the baseline takes in this batch before it is subtracted, and the loss is a sum."""
    reward = Term.of(rewards, real, weight=0)
    total, count = sum_over_devices((reward.total, reward.count))
    baseline = jnp.where(count > 0, decay * baseline + (1 - decay) * total / jnp.maximum(count, 1), baseline)
    return {
        "policy_loss": Term.of((baseline - rewards) * log_probability, real, summed=True),
        "reward": reward,
    }, baseline
