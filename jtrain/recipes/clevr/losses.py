"""Cross-entropy on programs and on answers or masks, and REINFORCE between the two (Williams, 1992)."""

from typing import cast

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Bool, Float, Int, PRNGKeyArray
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
        "program_loss" if model.engine else "loss": Term.of(
            optax.softmax_cross_entropy_with_integer_labels(logits, targets), is_token
        ),
        "token_accuracy": Term.of(logits.argmax(-1) == targets, is_token, weight=0),
    }


def on_answers(
    model: Reasoner, variables: Variables, batch: Batch, step: Step, config: ConfigDict
) -> tuple[Terms, Variables]:
    """Unless true programs are used, a generator's are sampled in training, even a frozen one's, and else decoded."""
    real, length, sampled, terms = batch["mask"], config.decode.max_length, None, Terms()
    answer_key, program_key, sampling_key = jax.random.split(step.key, 3)
    if not model.generator:
        ids = batch["program" if model.engine else "question"]
    elif not step.training:
        ids = model.programmer(variables).search(batch["question"], real, length, config.decode.beam).tokens
    elif config.train.on_programs:
        ids, terms = (
            batch["program"],
            on_programs(model, variables, batch, program_key) if trains_generator(config) else {},
        )
    else:
        programmer = model.programmer(variables, program_key if trains_generator(config) else None)
        sampled = programmer.sample(batch["question"], sampling_key, length, config.reinforce.temperature)
        ids = sampled.tokens
    # What is frozen keeps its BatchNorm statistics.
    is_learning = step.training and (config.train.engine if model.engine else not config.train.encoder_only)
    logits, changed = model.answer(variables, batch, ids, answer_key if is_learning else None)
    entropy, rewards = _judge_masks(logits, batch["region"]) if "region" in batch else _judge(logits, batch["answer"])
    terms["answer_loss"], changed = Term.of(entropy, real, config.loss.answer_weight), dict(changed)
    if model.reader and config.loss.reconstruction_weight:
        terms |= on_letters(model, variables, batch, config.loss.reconstruction_weight)
    if not step.training:
        return terms, changed
    if not (sampled and trains_generator(config)):
        return terms | {"mean_iou" if "region" in batch else "accuracy": Term.of(rewards, real, weight=0)}, changed
    policy, baseline = reinforce(
        sampled.log_probability, rewards, real, variables[REINFORCE]["reward"]["baseline"], config.reinforce.decay
    )
    return terms | policy, changed | {REINFORCE: {"reward": {"baseline": baseline}}}


def _judge(
    logits: Float[Array, "b answers"], answers: Int[Array, " b"]
) -> tuple[Float[Array, " b"], Bool[Array, " b"]]:
    return optax.softmax_cross_entropy_with_integer_labels(logits, answers), logits.argmax(-1) == answers


def _judge_masks(
    logits: Float[Array, "b h w 2"], region: Bool[Array, "b h w"]
) -> tuple[Float[Array, " b"], Float[Array, " b"]]:
    margin = logits[..., 1] - logits[..., 0]
    intersection, union = overlap(margin > 0, region)
    return optax.sigmoid_binary_cross_entropy(margin, region).mean((1, 2)), intersection / jnp.maximum(union, 1)


def overlap(found: Bool[Array, "b h w"], region: Bool[Array, "b h w"]) -> tuple[Int[Array, " b"], Int[Array, " b"]]:
    return (found & region).sum((1, 2)), (found | region).sum((1, 2))


def on_letters(model: Reasoner, variables: Variables, batch: Batch, weight: float) -> Terms:
    logits, places = cast(tuple[Array, Array], model.apply(variables, batch, method="rewrite"))
    ids = batch["letters"] - 1
    is_letter, squares = (ids >= 0) & batch["mask"][:, None], ((places - batch["places"]) ** 2).sum(-1)
    entropy = optax.sigmoid_binary_cross_entropy(logits, jax.nn.one_hot(ids, logits.shape[-1])).mean(-1)
    return {
        "reconstruction_loss": Term.of(entropy + squares / 2, is_letter, weight),
        "letter_accuracy": Term.of(logits.argmax(-1) == ids, is_letter, weight=0),
        "location_error": Term.of(jnp.sqrt(jax.lax.stop_gradient(squares)), is_letter, weight=0),
    }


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
