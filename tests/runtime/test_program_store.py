import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

import jtrain
from jtrain.config.loading import resolve_config
from jtrain.runtime.compilation.program_store import ProgramStore
from jtrain.runtime.devices import Devices
from tests.support import assert_same_bits, compilations, draw_line, toy

X = np.arange(4, dtype=np.float32)


@pytest.fixture
def folder(tmp_path):
    """An empty folder for JAX's cache, which keeps every program."""
    options = {"jax_compilation_cache_dir": str(tmp_path / "compiled"), "jax_persistent_cache_min_compile_time_secs": 0}
    before = {name: jax.config.values[name] for name in options}
    for values in (options, before):
        compilation_cache.reset_cache()
        for name, value in values.items():
            jax.config.update(name, value)
        if values is options:
            yield tmp_path / "compiled"


def call(identity, function, *arguments):
    """Run a function as a new process would. Return its result, and whether it was traced."""
    traced = []

    def noting(*arguments):
        traced.append(True)
        return function(*arguments)

    program = Devices(resolve_config(toy()).settings).program(noting, ProgramStore(identity))
    return jax.tree.map(lambda x: x.tolist(), program(*arguments)), bool(traced)


def squares(x):
    return {"sum": jnp.square(x).sum()}


def test_a_program_is_traced_once_for_each_identity_and_shape(folder):
    assert [call("a", squares, x) for x in (X, X + 1, X[:2])] == [
        ({"sum": 14}, True),
        ({"sum": 30}, False),
        ({"sum": 1}, True),
    ]
    assert [call("same program", squares, X) for _ in range(2)] == [({"sum": 14}, True), ({"sum": 14}, False)]
    assert [call(name, lambda x, name=name: -x[name], {"p": X[1], "q": X[2]})[0] for name in "pqp"] == [-1, -2, -1]
    with jax.default_matmul_precision("bfloat16"):
        assert call("a", squares, X)[1]


def test_a_loaded_programs_results_have_the_type_of_a_compiled_ones(folder):
    devices = Devices(resolve_config(toy()).settings)
    compiled, loaded = (devices.program(lambda x: x + 1, ProgramStore("a"))(X) for _ in range(2))
    assert jax.typeof(loaded) == jax.typeof(compiled)


@pytest.mark.parametrize("damage", [lambda file: file.unlink(), lambda file: file.write_bytes(file.read_bytes()[:20])])
def test_lost_entries_are_made_good_from_jaxs_own(folder, damage):
    call("a", squares, X)
    for file in folder.glob("jtrain-*"):
        damage(file)
    assert [call("a", squares, X)[0] for _ in range(3)] == [{"sum": 14}] * 3


def test_a_program_that_calls_the_host_gets_this_processs_function(folder):
    for factor in (2, 3):
        result, _ = call("a", lambda x, factor=factor: jax.pure_callback(lambda x: factor * x, x, x), X)
        assert result == (factor * X).tolist()


def test_another_rate_decay_seed_or_length_compiles_nothing_and_takes_effect(folder, tmp_path):
    common = {"optimizer.name": "adamw", "optimizer.schedule": "cosine", "steps": 4}
    jtrain.train(jtrain.get_config("xor", common), tmp_path / "first")
    changes = {"optimizer.learning_rate": 0.03, "optimizer.weight_decay": 0.2, "seed": 5, "steps": 7}
    with compilations() as compiled:
        stored = jtrain.train(jtrain.get_config("xor", common | changes), tmp_path / "stored")
    assert not {"train_step", "eval_step"} & {*compiled}
    shutil.rmtree(folder)
    folder.mkdir()
    with compilations() as compiled:
        fresh = jtrain.train(jtrain.get_config("xor", common | changes), tmp_path / "fresh")
    assert "train_step" in compiled
    assert_same_bits(stored.weights(), fresh.weights())


def test_a_run_whose_config_was_edited_stores_nothing_under_the_new_keys(folder, ocr_run):
    line, edited = draw_line("cab"), jtrain.load(ocr_run[0])
    edited.config.precision = "bfloat16"  # Its model is already built, in float32.
    in_float32 = edited.predict(line)
    assert jtrain.load(ocr_run[0], overrides={"precision": "bfloat16"}).predict(line) != in_float32
