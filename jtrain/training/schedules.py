"""Learning-rate schedules. Each takes the number of updates made so far."""

import jax.numpy as jnp
import optax

from jtrain.errors import InputError
from jtrain.schema.core import OptimizerConfig

STRETCHED_TO_RUN = ("linear", "cosine", "exponential", "one_cycle")
"""The schedules whose shape depends on the run's length."""

_ONE_CYCLE_START = 1 / 25


def build_schedule(settings: OptimizerConfig, steps: int) -> optax.Schedule:
    """Return the schedule of one optimiser group. Its peak is `learning_rate`."""
    name, peak, warmup = settings.schedule, settings.learning_rate, settings.warmup_steps
    if name == "noam" and not warmup:
        raise InputError("The noam schedule peaks at the end of its warm-up: set optimizer.warmup_steps.")
    if name == "exponential" and not settings.final_scale:
        raise InputError("An exponential schedule never reaches 0: set optimizer.final_scale above it.")
    shape = _shape(settings, steps)
    # The warm-up starts at 1/warmup of the peak and not at 0, so that the first update is not wasted.
    return lambda count: peak * jnp.minimum((count + 1) / max(warmup, 1), 1) * shape(count)


def _shape(settings: OptimizerConfig, steps: int) -> optax.Schedule:
    warmup, final, factor = settings.warmup_steps, settings.final_scale, settings.decay_factor
    decay_steps = max(steps - warmup, 1)
    match settings.schedule:
        case "linear":
            return optax.linear_schedule(1.0, final, decay_steps, transition_begin=warmup)
        case "cosine":
            return optax.join_schedules([lambda _: 1.0, optax.cosine_decay_schedule(1.0, decay_steps, final)], [warmup])
        case "exponential":
            return optax.exponential_decay(1.0, decay_steps, final, transition_begin=warmup)
        case "step":
            return optax.exponential_decay(1.0, settings.decay_every, factor, staircase=True)
        case "multi_step":
            return optax.piecewise_constant_schedule(1.0, dict.fromkeys(settings.milestones, factor))
        case "noam":
            return lambda count: jnp.minimum(jnp.sqrt(warmup / (count + 1)), 1)
        case "one_cycle":
            return _one_cycle(_ONE_CYCLE_START, 1.0, final, settings.peak_at, steps)
        case _:
            return optax.constant_schedule(1.0)


def build_beta1_cycle(settings: OptimizerConfig, steps: int) -> optax.Schedule:
    """Return a schedule for Adam's `beta1`: to `peak_beta1` and back, in step with the one-cycle learning rate."""
    if settings.schedule != "one_cycle" or settings.name == "sgd" or settings.peak_beta1 is None:
        raise InputError("optimizer.peak_beta1 needs Adam or AdamW and the one_cycle schedule. Set it to None.")
    return _one_cycle(settings.beta1, settings.peak_beta1, settings.beta1, settings.peak_at, steps)


def _one_cycle(start: float, peak: float, final: float, peak_at: float, steps: int) -> optax.Schedule:
    """Rise and fall by two half cosines. The peak is at the same step as PyTorch's, unlike that of Optax's own."""
    peak_step = max(peak_at * steps - 1, 1e-3)
    rise = optax.cosine_decay_schedule(1.0, peak_step)
    fall = optax.cosine_decay_schedule(1.0, max(steps - 1 - peak_step, 1))
    phases = [lambda count: peak + (start - peak) * rise(count), lambda count: final + (peak - final) * fall(count)]
    return optax.join_schedules(phases, [peak_step])
