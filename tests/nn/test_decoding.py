import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jtrain.nn.decoding import autoregressive
from jtrain.nn.layers.transformer import Decoder, TransformerSpec

START, END, SIZE, LENGTH, ROWS = 1, 2, 4, 4, 6

# Log-probabilities for each row and every prefix, the prefix being written as a number.
TABLE = jax.nn.log_softmax(
    2 * np.random.default_rng(0).normal(size=(ROWS, SIZE ** (LENGTH + 1), SIZE)) - 2 * (np.arange(SIZE) == END)
)


def next_scores(tokens, position, cache):
    rows, prefixes = cache
    prefixes = prefixes * SIZE + tokens
    return TABLE[rows, prefixes], (rows, prefixes)


def empty_cache(width=1):
    return jnp.repeat(jnp.arange(ROWS), width), jnp.zeros(ROWS * width, int)


def scores_of(row, sequence):
    prefixes = itertools.accumulate([START, *sequence[:-1]], lambda prefix, token: prefix * SIZE + token)
    return [np.asarray(TABLE)[row, prefix, token] for prefix, token in zip(prefixes, sequence, strict=True)]


def sequences(decoded):
    return [row[:length] for row, length in zip(decoded.tokens.tolist(), decoded.lengths.tolist(), strict=True)]


def test_greedy_equals_a_plain_loop():
    limits = [4, 4, 4, 2, 9, 0]
    decoded = autoregressive.greedy(next_scores, empty_cache(), jnp.array(limits), LENGTH, START, END)
    for row, actual in enumerate(sequences(decoded)):
        expected = []
        while len(expected) < min(limits[row], LENGTH) and END not in expected:
            expected.append(max(range(SIZE), key=lambda token: scores_of(row, [*expected, token])[-1]))
        assert actual == expected
        assert decoded.truncated[row] == (END not in expected)
        if expected:
            np.testing.assert_allclose(decoded.probabilities[row, : len(actual)], np.exp(scores_of(row, actual)), 1e-5)


@pytest.mark.parametrize("width", [1, 2])
def test_decoding_stops_when_every_row_has_ended(width):
    calls = []

    def end_at_third_step(tokens, position, cache):
        jax.debug.callback(calls.append, position)
        return 20 * jax.nn.one_hot(jnp.full(len(tokens), jnp.where(position == 2, END, 3)), SIZE) - 20, cache

    arguments = end_at_third_step, (), jnp.full(2, 100), 100, START, END
    decoded = autoregressive.greedy(*arguments) if width == 1 else autoregressive.beam_search(*arguments, width)
    jax.effects_barrier()
    assert sequences(decoded) == [[3, 3, END]] * 2
    assert len(calls) == 3


def test_a_wide_beam_equals_exhaustive_search():
    width = SIZE**LENGTH
    decoded = autoregressive.beam_search(
        next_scores, empty_cache(width), jnp.full(ROWS, LENGTH), LENGTH, START, END, width
    )
    candidates = {
        full[: full.index(END) + 1] if END in full else full for full in itertools.product(range(SIZE), repeat=LENGTH)
    }
    best = [list(max(candidates, key=lambda sequence: sum(scores_of(row, sequence)))) for row in range(ROWS)]
    assert sequences(decoded) == best
    assert decoded.truncated.tolist() == [END not in sequence for sequence in best]
    assert best != sequences(
        autoregressive.greedy(next_scores, empty_cache(), jnp.full(ROWS, LENGTH), LENGTH, START, END)
    )
    for row, sequence in enumerate(best):
        np.testing.assert_allclose(decoded.probabilities[row, : len(sequence)], np.exp(scores_of(row, sequence)), 1e-5)


@pytest.mark.parametrize(("norm_first", "centres"), [(False, None), (True, np.linspace(0, 4, 10).reshape(2, 5))])
def test_cached_steps_equal_one_pass_over_the_whole_sequence(norm_first, centres):
    x, encoded = np.random.default_rng(0).standard_normal((2, 2, 5, 8), np.float32)
    mask = np.arange(5) < np.array([[5], [2]])

    def decode_whole_and_stepwise(decoder):
        memory = decoder.project_memory(encoded, mask)
        whole, _ = decoder(x, jnp.arange(5), memory, None, centres, training=False)
        cache, stepped = decoder.empty_cache(2, 7), []
        for position in range(5):
            centre = None if centres is None else centres[:, position, None]
            y, cache = decoder(x[:, position, None], jnp.array([position]), memory, cache, centre, training=False)
            stepped.append(y)
        return whole, jnp.concatenate(stepped, axis=1)

    decoder = Decoder(TransformerSpec(8, 2, 16, 0.0, norm_first), depth=2)
    (whole, stepped), _ = decoder.init_with_output(jax.random.key(0), method=decode_whole_and_stepwise)
    np.testing.assert_allclose(stepped, whole, atol=1e-5)


def test_samples_follow_the_models_distribution():
    # A Markov chain over (end, a, b), started from b.
    chain = jnp.log(jnp.array([[1, 1e-9, 1e-9], [0.5, 0.1, 0.4], [0.2, 0.7, 0.1]]))
    drawn = autoregressive.sample(
        lambda tokens, _, cache: (chain[tokens], cache), None, jax.random.key(0), 20_000, 2, 2, 0
    )
    expected = {(0, 0): 0.2, (1, 0): 0.35, (1, 1): 0.07, (1, 2): 0.28, (2, 0): 0.02, (2, 1): 0.07, (2, 2): 0.01}
    for tokens, probability in expected.items():
        rows = (np.asarray(drawn.tokens) == tokens).all(1)
        assert rows.mean() == pytest.approx(probability, abs=0.01)
        np.testing.assert_allclose(np.exp(drawn.log_probability[rows]), probability, rtol=1e-5)
        assert (drawn.lengths[rows] == 1 + bool(tokens[0])).all() and (drawn.truncated[rows] == all(tokens)).all()
