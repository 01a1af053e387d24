"""Keeping executables on disk under a key that is known without tracing, so that a later process starts quickly.

JAX's own cache is keyed by the lowered program, and tracing and lowering take seconds. Here an index entry, keyed by
all that the trace could depend on, names the executable. Both share JAX's folder and its switches.
"""

import contextlib
import copyreg
import dataclasses
import functools
import hashlib
import importlib.metadata
import os
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import jax
from jax._src.compilation_cache import compress_executable, decompress_executable
from jax._src.lib import xla_client
from jax.experimental import serialize_executable
from jax.experimental.layout import Layout
from jax.stages import Compiled, Lowered

from jtrain.data import cache

Value = TypeVar("Value")

_LIKE_FIRST_ARGUMENT = "like the first argument"

# jax 0.12 has this singleton in every array's type, and compares it by identity. If it were unpickled as a new object,
# a loaded program's results could not be differentiated.
copyreg.pickle(type(Layout.AUTO), lambda _: (getattr, (Layout, "AUTO")))


@dataclasses.dataclass(frozen=True)
class ProgramStore:
    """The stored executables of one function.

    `identity` must determine the function, given jtrain's source: its name, and the settings that it closes over.
    Once `is_valid` says that it no longer does, the store is not used.
    """

    identity: str
    is_valid: Callable[[], bool] = lambda: True

    def load(self, arguments: tuple) -> Compiled | None:
        """Return the executable for arguments of these shapes and shardings, if it is stored."""
        if not (entry := self.is_valid() and _read(self._index_name(arguments))):
            return None
        name, outputs = entry
        return _load(name, arguments, jax.tree.map(lambda x: arguments[0] if x == _LIKE_FIRST_ARGUMENT else x, outputs))

    def compile(self, lowered: Lowered, arguments: tuple, options: dict[str, Any]) -> Compiled:
        """Compile a function that was lowered with `keep_unused`, unless other settings led to the same program."""
        if not (_folder() and self.is_valid()):
            return lowered.compile(options)
        name = _name(lowered.as_text(), _describe(arguments), options)
        outputs, first = jax.tree.map(lambda _: 0, (lowered.out_info, arguments[0]))
        if not (compiled := _load(name, arguments, outputs)):
            with _noting_cache_hits() as hits:
                compiled = lowered.compile(options)
            # XLA leaves the machine code out when it serialises a CPU executable that it has itself loaded.
            if hits or not _save(name, compiled):
                return compiled

        # A train state's structure holds the recipe, which is not stored. The loader has it in its first argument.
        def is_like_first(tree: Any) -> bool:
            return type(tree) is type(first) and jax.tree.flatten(tree) == jax.tree.flatten(first)

        outputs = jax.tree.map(
            lambda x: _LIKE_FIRST_ARGUMENT if is_like_first(x) else x, outputs, is_leaf=is_like_first
        )
        _write(self._index_name(arguments), (name, outputs))
        return compiled

    def remember(self, compute: Callable[[], Value]) -> Value:
        """Return the stored result of tracing something, such as its shapes, or else compute and store it."""
        if (value := _read(name := self._index_name(()))) is None:
            _write(name, value := compute())
        return value

    def _index_name(self, arguments: tuple) -> str:
        options = sorted((name, x) for name, x in jax.config.values.items() if not _is_about_caching(name))
        return _name(_source_digest(), options, self.identity, _describe(arguments)) if _folder() else ""


def _load(name: str, arguments: tuple, outputs: Any) -> Compiled | None:
    if executable := _read(name):
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            trees = jax.tree.structure((arguments, {})), jax.tree.structure(outputs)
            return serialize_executable.deserialize_and_load(executable, *trees)
    return None


def _save(name: str, compiled: Compiled) -> bool:
    try:
        executable, _, _ = serialize_executable.serialize(compiled)
    except Exception:  # A host callback does not pickle, and a backend need not support this.
        return False
    _write(name, executable)
    return True


@contextlib.contextmanager
def _noting_cache_hits() -> Iterator[list[str]]:
    hits: list[str] = []

    def note(event: str, **_: str | int) -> None:
        if event == "/jax/compilation_cache/cache_hits":
            hits.append(event)

    jax.monitoring.register_event_listener(note)
    try:
        yield hits
    finally:
        jax.monitoring.unregister_event_listener(note)


def _read(name: str) -> Any:
    """Return None for an entry that is missing or damaged. JAX's three decompressors each have their own errors."""
    with contextlib.suppress(Exception):
        return (folder := _folder()) and pickle.loads(decompress_executable((folder / name).read_bytes()))
    return None


def _write(name: str, value: Any) -> None:
    if folder := _folder():
        cache.write_file(folder / name, compress_executable(pickle.dumps(value)))


def _folder() -> Path | None:
    """Several hosts must all compile or all load, so they store nothing. JAX's own size limit allows no other files."""
    options = jax.config.values
    is_on = options["jax_enable_compilation_cache"] and options["jax_compilation_cache_max_size"] == -1
    folder = options["jax_compilation_cache_dir"]
    return Path(folder) if is_on and folder and "://" not in folder and jax.process_count() == 1 else None


def _name(*parts: object) -> str:
    flags = [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]
    return f"jtrain-{hashlib.sha256(ascii((_platform(), flags, parts)).encode()).hexdigest()}-cache"


def _is_about_caching(option: str) -> bool:
    return any(word in option for word in ("cache", "log", "async_dispatch"))


def _describe(arguments: tuple) -> str:
    leaves = jax.tree.leaves_with_path(arguments)
    return repr([(jax.tree_util.keystr(path), x.shape, x.dtype, getattr(x, "sharding", None)) for path, x in leaves])


@functools.cache
def _source_digest() -> str:
    files = sorted(Path(__file__).parents[2].rglob("*.py"))  # All of jtrain.
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


@functools.cache
def _platform() -> list[Any]:
    """The topology's fingerprint covers a CPU's instruction sets, so unlike machines can share a home folder."""
    devices, versions = jax.devices(), map(importlib.metadata.version, ("jax", "jaxlib", "flax", "optax", "numpy"))
    return [*versions, devices[0].client.platform_version, xla_client.get_topology_for_devices(devices).fingerprint()]
