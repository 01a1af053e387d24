import jax
import jax.numpy as jnp

from jtrain.nn.decoding import autoregressive


def force_samples(monkeypatch, tokens):
    """Make `sample` draw a case's tokens. A step's key becomes its position, and then a row's key its token."""
    monkeypatch.setattr(jax.random, "fold_in", lambda _, position: position)
    monkeypatch.setattr(autoregressive, "row_keys", lambda position, _: jnp.asarray(tokens)[:, position])
    monkeypatch.setattr(jax.random, "categorical", lambda token, _: token)
