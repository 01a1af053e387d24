"""Three ways to find states of high likelihood. Each is a pure step of many chains, which know nothing of scenes."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, PRNGKeyArray

State = Any


class Problem(NamedTuple):
    """The prior must be uniform over the valid states, and the proposal symmetric, so that neither has a density."""

    draw: Callable[[PRNGKeyArray], State]
    propose: Callable[[PRNGKeyArray, State], State]
    is_valid: Callable[[State], Bool[Array, ""]]
    judge: Callable[[State, Bool[Array, " chains"]], tuple[Float[Array, " chains"], Any]]
    """For all chains' states, and which are valid: the log-likelihood, at most 0, and whatever else should be kept."""


class Sample(NamedTuple):
    state: State
    log_likelihood: Float[Array, "*steps chains"]
    notes: Any
    accepted: Bool[Array, "*steps chains"]


def begin(problem: Problem, key: PRNGKeyArray, chains: int) -> Sample:
    return _judged(problem, jax.vmap(problem.draw)(jax.random.split(key, chains)))


def step(problem: Problem, method: str, current: Sample, key: PRNGKeyArray) -> Sample:
    """A chain that accepts nothing stays where it is. Drawing again instead would favour states near the invalid."""
    chains, (move_key, chance_key) = len(current.accepted), jax.random.split(key)
    if method == "metropolis":
        new = _judged(problem, jax.vmap(problem.propose)(jax.random.split(move_key, chains), current.state))
    else:
        new = begin(problem, move_key, chains)
    luck = jnp.log(jax.random.uniform(chance_key, (chains,)))
    bar = {"metropolis": current.log_likelihood + luck, "rejection": luck, "best": current.log_likelihood}[method]
    accepted = new.log_likelihood > bar
    chosen = jax.tree.map(lambda a, b: jax.vmap(jnp.where)(accepted, a, b), new, current)
    return chosen._replace(accepted=accepted)


def run(problem: Problem, method: str, first: Sample, keys: PRNGKeyArray) -> Sample:
    """Return the sample after each step."""
    advance = functools.partial(step, problem, method)
    return lax.scan(lambda current, key: (advance(current, key),) * 2, first, keys)[1]


def kept(method: str, accepted: Bool[np.ndarray, "steps chains"]) -> Bool[np.ndarray, "steps chains"]:
    """Return which samples count: a chain's second half, repeats included; those accepted; or each chain's last."""
    steps = np.arange(len(accepted))[:, None] + np.zeros_like(accepted, int)
    return {"metropolis": steps >= len(steps) // 2, "rejection": accepted, "best": steps == len(steps) - 1}[method]


def r_hat(values: Float[np.ndarray, "steps chains"]) -> float:
    """Return the split potential scale reduction (Gelman et al., 2013), which is near 1 once the chains agree."""
    half = len(values) // 2
    halves = np.concatenate([values[:half], values[len(values) - half :]], axis=1, dtype=float)
    within, between = halves.var(0, ddof=1).mean(), halves.mean(0).var(ddof=1)
    if not within:
        return np.inf if between else 1.0
    return float(np.sqrt((half - 1) / half + between / within))


def _judged(problem: Problem, states: State) -> Sample:
    is_valid = jax.vmap(problem.is_valid)(states)
    log_likelihood, notes = problem.judge(states, is_valid)
    return Sample(states, jnp.where(is_valid, log_likelihood, -jnp.inf), notes, is_valid)
