"""Cross-entropy on programs and on answers or masks, and REINFORCE between the two (Williams, 1992)."""

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Float, PRNGKeyArray, Scalar, Shaped

from jtrain.contract.recipe import Batch, Step, Variables
from jtrain.contract.terms import Term, Terms
from jtrain.data.vocabulary import PAD
from jtrain.nn.collectives import sum_over_devices
from jtrain.recipes.clevr.config import ClevrConfig
from jtrain.recipes.clevr.models.letter_encoder import LetterEncoder
from jtrain.recipes.clevr.models.model import ClevrModel

REINFORCE = "reinforce"
"""The collection that holds the baseline, which is the moving mean of the reward."""

PerRow = Shaped[Array, " b"]


def initial_state(settings: ClevrConfig) -> Variables:
    """Return the collections that the loss needs besides the model's."""
    return {REINFORCE: {"reward": {"baseline": jnp.float32(0)}}} if settings.uses_reinforce else {}


def program_terms(model: ClevrModel, variables: Variables, batch: Batch, key: PRNGKeyArray | None) -> Terms:
    """Return the generator's loss under teacher forcing."""
    logits = model.bind_generator(variables, key).teacher_force(batch["question"], batch["program"][:, :-1])
    targets = batch["program"][:, 1:]
    is_token = (targets != PAD) & batch["mask"][:, None]
    entropy = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    return {
        "program_loss" if model.engine else "loss": Term.of(entropy, is_token),
        "token_accuracy": Term.of(logits.argmax(-1) == targets, is_token, weight=0),
    }


def answer_terms(
    model: ClevrModel, variables: Variables, batch: Batch, step: Step, settings: ClevrConfig
) -> tuple[Terms, Variables]:
    """Return the loss of a model that answers or predicts masks, and the collections that changed.

    In training, the engine runs true programs if there is no generator or `train.on_programs` is set. Otherwise it runs
    programs sampled from the generator, even a frozen one. In evaluation, the generator's programs are decoded.
    """
    samples = settings.reinforce.samples if step.training and settings.uses_reinforce else 1
    if samples > 1:
        batch = {name: jnp.repeat(x, samples, 0) for name, x in batch.items()}
    mask, train, decode, sampled, terms = batch["mask"], settings.train, settings.decode, None, Terms()
    answer_key, program_key, sampling_key = jax.random.split(step.key, 3)
    if not model.generator:
        ids = batch["program" if model.engine else "question"]
    elif not step.training:
        ids = model.bind_generator(variables).search(batch, decode).tokens
    elif train.on_programs:
        ids = batch["program"]
        if settings.trains_generator:
            terms = program_terms(model, variables, batch, program_key)
    else:
        generator = model.bind_generator(variables, program_key if settings.trains_generator else None)
        sampled = generator.sample(batch["question"], sampling_key, decode.max_length, settings.reinforce.temperature)
        ids = sampled.tokens
    # A frozen network keeps its BatchNorm statistics.
    is_training = step.training and (train.engine if model.engine else not train.encoder_only)
    logits, changed = model.answer(variables, batch, ids, answer_key if is_training else None)
    entropy, rewards = _loss_and_reward(logits, batch)
    terms["answer_loss"] = Term.of(entropy, mask, settings.loss.answer_weight)
    if settings.loss.reconstruction_weight and (encoder := model.bind(variables).reader):
        terms |= _reconstruction_terms(encoder, batch, settings.loss.reconstruction_weight)
    if sampled and settings.trains_generator and samples > 1:
        return terms | reinforce_leave_one_out(sampled.log_probability, rewards, mask, samples), changed
    if sampled and settings.trains_generator:
        baseline = variables[REINFORCE]["reward"]["baseline"]
        policy, baseline = reinforce(sampled.log_probability, rewards, mask, baseline, settings.reinforce.decay)
        return terms | policy, changed | {REINFORCE: {"reward": {"baseline": baseline}}}
    if step.training:
        terms["mean_iou" if "region" in batch else "accuracy"] = Term.of(rewards, mask, weight=0)
    return terms, changed


def _loss_and_reward(logits: Float[Array, "b *pixels classes"], batch: Batch) -> tuple[PerRow, PerRow]:
    """Return each row's cross-entropy and its reward: whether the answer is right, or the mask's IoU."""
    if "region" not in batch:
        answers = batch["answer"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, answers), logits.argmax(-1) == answers
    mask = compare_masks(logits, batch)
    entropy = optax.sigmoid_binary_cross_entropy(mask["margin"], batch["region"]).mean((1, 2))
    return entropy, mask["intersection"] / jnp.maximum(mask["union"], 1)


def compare_masks(logits: Float[Array, "b h w 2"], batch: Batch) -> dict[str, Array]:
    """Return each pixel's `margin`, which is positive inside the mask, and its overlap with any true mask."""
    margin = logits[..., 1] - logits[..., 0]
    if "region" not in batch:
        return {"margin": margin}
    predicted, true = margin > 0, batch["region"]
    return {"margin": margin, "intersection": (predicted & true).sum((1, 2)), "union": (predicted | true).sum((1, 2))}


def _reconstruction_terms(encoder: LetterEncoder, batch: Batch, weight: float) -> Terms:
    logits, places = encoder.reconstruct(batch)
    ids = batch["letters"] - 1
    is_letter, squares = (ids >= 0) & batch["mask"][:, None], ((places - batch["places"]) ** 2).sum(-1)
    entropy = optax.sigmoid_binary_cross_entropy(logits, jax.nn.one_hot(ids, logits.shape[-1])).mean(-1)
    return {
        "reconstruction_loss": Term.of(entropy + squares / 2, is_letter, weight),
        "letter_accuracy": Term.of(logits.argmax(-1) == ids, is_letter, weight=0),
        "location_error": Term.of(jnp.sqrt(jax.lax.stop_gradient(squares)), is_letter, weight=0),
    }


def reinforce(
    log_probability: PerRow, rewards: PerRow, mask: PerRow, baseline: Scalar, decay: float
) -> tuple[Terms, Scalar]:
    """Return the policy gradient's loss, and the new baseline.

    As in the original, the baseline is updated with this batch before it is subtracted, and the loss is a sum.
    """
    reward = Term.of(rewards, mask, weight=0)
    total, count = sum_over_devices((reward.total, reward.count))
    baseline = jnp.where(count > 0, decay * baseline + (1 - decay) * total / jnp.maximum(count, 1), baseline)
    policy_loss = Term.of((baseline - rewards) * log_probability, mask, summed=True)
    return {"policy_loss": policy_loss, "reward": reward}, baseline


def reinforce_leave_one_out(log_probability: PerRow, rewards: PerRow, mask: PerRow, samples: int) -> Terms:
    """Return the policy gradient's loss, where each question has `samples` rows in a run (Kool et al., 2019).

    A question's own baseline takes away the luck of easy questions, and of answers that any program gets right.
    """
    own = rewards.astype(jnp.float32).reshape(-1, samples)
    # This is the reward less the mean of the others, in a form that is exactly 0 when all are equal.
    advantages = (samples * own - own.sum(1, keepdims=True)) / (samples - 1)
    policy_loss = Term.of(-advantages.ravel() * log_probability / samples, mask, summed=True)
    return {"policy_loss": policy_loss, "reward": Term.of(rewards, mask, weight=0)}
