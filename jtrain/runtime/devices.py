"""`Devices`: putting batches and weights on the mesh, and compiling functions for it."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Int32

from jtrain.data.pipeline.batches import HostBatch
from jtrain.data.pipeline.buckets import round_up
from jtrain.errors import InputError, warn_once
from jtrain.nn.collectives import DEVICE_AXIS
from jtrain.runtime import process
from jtrain.runtime.compilation.compiler_options import compiler_options, quick_compiler_options
from jtrain.runtime.compilation.flops import peak_flops
from jtrain.runtime.compilation.program import Program
from jtrain.runtime.mesh import build_mesh, is_mapped, mesh_of, tracing_on
from jtrain.runtime.weight_shardings import Annotations, WeightShardings
from jtrain.schema.core import DATA_AXIS, MESH_AXES, MODEL_AXIS, Config

DeviceBatch = dict[str, jax.Array]


class Devices:
    """All devices, as a mesh with the axes `data` and `model`.

    Args:
        config: The run's settings.
        devices: The devices to use, if not all that JAX finds.
        per_device: The recipe's attribute. With it, each device has rows of its own. Without it, those along `model`
            share theirs.
        annotations: Gives the model's annotations. It is called when weights are first placed, since the model may
            depend on the data, which is read for these devices.

    Attributes:
        count: The number of devices, on all hosts.
        batch_shards: The number of parts that a batch is split into.
    """

    def __init__(
        self,
        config: Config,
        devices: Sequence[Any] = (),
        per_device: bool = False,
        annotations: Callable[[], Annotations] = dict,
    ) -> None:
        self._config = config
        self._per_device = per_device
        self._annotations = annotations
        self._pmap = config.parallel == "pmap"
        if self._pmap and (config.shard_weights or config.mesh.model > 1 or jax.process_count() > 1):
            raise InputError("parallel=pmap keeps whole weights on each device of one host. Use parallel=jit.")
        self.mesh = build_mesh(devices or jax.devices(), config.mesh.model, by_topology=not per_device)
        self._devices = list(self.mesh.devices.flat)
        self.count, self.are_cpus = len(self._devices), self._devices[0].platform == "cpu"
        self._are_all_own = all(map(_is_own, self._devices))
        self.batch_shards = self.count if per_device else self.mesh.shape[DATA_AXIS]
        holders = self.mesh.devices.reshape(self.batch_shards, -1)
        self._own_shards = [shard for shard in range(self.batch_shards) if any(map(_is_own, holders[shard]))]
        self.replicated = NamedSharding(self.mesh, PartitionSpec())
        self.by_rows = NamedSharding(self.mesh, PartitionSpec(MESH_AXES if per_device else DATA_AXIS))
        self.compiler_options = compiler_options(self._devices, config.deterministic)
        peak = peak_flops(self._devices[0].device_kind, config.precision, config.matmul_precision)
        self.peak_flops = None if peak is None else peak * self.count
        self._replicate = self.jit(lambda tree: tree)

    def __str__(self) -> str:
        kinds = collections.Counter(device.device_kind for device in self._devices)
        hosts = f" on {jax.process_count()} hosts" if jax.process_count() > 1 else ""
        data, model = self.mesh.devices.shape
        grid = f", as a mesh of {data} (data) x {model} (model)" if model > 1 else ""
        return ", ".join(f"{count} x {kind}" for kind, count in kinds.items()) + hosts + grid

    @property
    def puts_ahead(self) -> bool:
        """Whether a thread should put batches on the devices ahead of their use."""
        return not self.are_cpus

    def share(self, batch_size: int, micro_batches: int = 1) -> range:
        """Return this host's rows of a batch, once each micro-batch is padded to divide among the devices."""
        in_a_shard = round_up(batch_size, self.batch_shards) // self.batch_shards * micro_batches
        first = min(self._own_shards, default=0)
        return range(first * in_a_shard, (first + len(self._own_shards)) * in_a_shard)

    def put(self, batch: HostBatch) -> DeviceBatch:
        """Join each host's share into one batch on the devices."""
        if self._are_all_own:
            return self._put_by_rows(dict(batch))
        rows = self._whole_rows(len(batch["mask"]))
        return {
            name: jax.make_array_from_process_local_data(self.by_rows, share, (rows, *share.shape[1:]))
            for name, share in batch.items()
        }

    def put_for_training(self, batch: HostBatch) -> DeviceBatch:
        """Put a batch on the devices as `training_program` takes it. Under `pmap` it has an axis for them."""
        if not self._pmap:
            return self.put(batch)
        shares = {name: x.reshape(self.count, -1, *x.shape[1:]) for name, x in batch.items()}
        return self._put_by_rows(shares)

    def put_on_each(self, values: Sequence[int]) -> Int32[jax.Array, "devices values"]:
        """Return an array with a row for each device, which holds the values that its host gives."""
        sharding = NamedSharding(self.mesh, PartitionSpec(MESH_AXES))
        return jax.make_array_from_callback((self.count, len(values)), sharding, lambda _: np.array([values], np.int32))

    def fetch(self, tree: Any) -> Any:
        """Return sharded arrays as whole NumPy arrays. With several hosts, all must call it."""
        return jax.device_get(self.start_fetching(tree))

    def start_fetching(self, tree: Any) -> Any:
        """Do the part of `fetch` that need not wait. `jax.device_get` does the rest."""
        return jax.copy_to_host_async(self._replicate(tree) if jax.process_count() > 1 else tree)

    def fetch_weights(self, tree: Any) -> Any:
        """Like `fetch`, but an array at a time, since no device may have room for all of them."""
        return jax.tree.map(lambda x: jax.device_get(x) if x.is_fully_replicated else self.fetch(x), tree)

    def place(self, tree: Any) -> Any:
        """Put arrays on the devices, sharded as parameters are. They must be the same on every host."""
        shardings = self.shardings(tree)
        if self._are_all_own:
            return jax.device_put(tree, shardings, may_alias=False)
        return jax.tree.map(lambda x, own: jax.make_array_from_callback(x.shape, own, x.__getitem__), tree, shardings)

    def shardings(self, tree: Any) -> Any:
        """Return the sharding of each array in a model's variables or a train state."""
        return self._weight_shardings.stored(tree)

    def templates(self, tree: Any) -> Any:
        """Return the shapes of a model's variables or a train state, each with its sharding."""
        return jax.tree.map(
            lambda x, own: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=own), tree, self.shardings(tree)
        )

    def for_use(self, tree: Any) -> Any:
        """Inside a step, gather what `shard_weights` has split. XLA would do so at each trip of a decoding loop."""
        if self._per_device:  # Its `shard_map` gathers everything.
            return tree
        return self._constrained(tree, self._weight_shardings.in_use)

    def for_storage(self, tree: Any) -> Any:
        """Inside a step, split the new state as the old one was, even under a caller's own `jit`."""
        return self._constrained(tree, self._weight_shardings.stored)

    def batch_template(self, batch: HostBatch, batch_size: int, micro_batches: int = 1) -> dict[str, Any]:
        """Return the shapes and shardings that `put` would give a whole batch of such rows."""
        rows = round_up(batch_size, self.batch_shards) * micro_batches
        return {
            name: jax.ShapeDtypeStruct(
                (rows, *x.shape[1:]), jax.dtypes.canonicalize_dtype(x.dtype), sharding=self.by_rows
            )
            for name, x in batch.items()
        }

    def jit(
        self, function: Callable, out_shardings: Any = None, donate: bool = False, optimise: bool = True
    ) -> jax.stages.Wrapped:
        """Compile `function`. By default its results are replicated, so that every host can read them.

        Turn `optimise` off for one that takes less time to run than to compile.
        """
        quick_options = {} if optimise else quick_compiler_options(self._devices)
        return jax.jit(
            self._with_tracing(function),
            out_shardings=self.replicated if out_shardings is None else out_shardings,
            donate_argnums=(0,) if donate else (),
            compiler_options=self.compiler_options | quick_options,
        )

    def program(self, function: Callable, out_shardings: Any = None, donate: bool = False) -> Program:
        """Like `jit`, for a function that is worth compiling ahead of its calls."""
        return Program(self.jit(function, out_shardings, donate), self.compiler_options)

    def model_program(self, function: Callable, out_shardings: Any) -> Program:
        """Like `program`, for a function of a model's variables and a batch."""

        @functools.wraps(function)
        def with_weights_in_use(variables: Any, batch: DeviceBatch) -> Any:
            return function(self.for_use(variables), batch)

        return self.program(with_weights_in_use, out_shardings)

    def training_program(self, step: Callable, state: Any) -> Program:
        """Wrap `train_step` in `jit` or `pmap`. The state is donated, and the new one is sharded as it was."""
        if not self._pmap:
            return self.program(step, (self.shardings(state), self.replicated), donate=True)
        mapped = jax.pmap(step, DEVICE_AXIS, in_axes=(None, 0), out_axes=None, donate_argnums=0, devices=self._devices)
        return Program(mapped, self.compiler_options)

    @contextlib.contextmanager
    def tracing(self, arguments: Any = None) -> Iterator[None]:
        """Set the config's precision and mesh while a function is traced. The rest of the process keeps its own.

        A caller's own loop may have moved the function's `arguments` to another mesh, which is then the one to use.
        """
        is_placed = arguments is not None and not mesh_of(arguments).empty
        mesh = mesh_of(arguments) if is_placed else self.mesh.abstract_mesh
        with contextlib.ExitStack() as stack:
            if self._config.matmul_precision is not None:
                stack.enter_context(jax.default_matmul_precision(self._config.matmul_precision))
            if not self._per_device:
                stack.enter_context(tracing_on(mesh, self._config.mesh))
            yield

    def _put_by_rows(self, batch: HostBatch) -> DeviceBatch:
        placed = jax.device_put(batch, self.by_rows)
        # A step whose batch is not ready runs on the thread that copies it, where glibc maps large blocks anew.
        return jax.block_until_ready(placed) if process.keeps_freed_memory() else placed

    def _with_tracing(self, function: Callable) -> Callable:
        @functools.wraps(function)
        def traced(*arguments: Any) -> Any:
            with self.tracing():
                return function(*arguments)

        return traced

    def _whole_rows(self, own_rows: int) -> int:
        """Return the rows of a batch of which this host has so many."""
        return own_rows // len(self._own_shards) * self.batch_shards

    def _constrained(self, tree: Any, shardings: Callable[[Any], Any]) -> Any:
        if not self._weight_shardings.axes or is_mapped():
            return tree
        return lax.with_sharding_constraint(tree, shardings(tree))

    @functools.cached_property
    def _weight_shardings(self) -> WeightShardings:
        has_model_axis = self.mesh.shape[MODEL_AXIS] > 1
        if not self._config.shard_weights:
            storage_axes: tuple[str, ...] = ()
        elif self._per_device and has_model_axis:
            storage_axes = (MODEL_AXIS,)  # The weights are then gathered among neighbours, and not across a pod.
        else:
            storage_axes = MESH_AXES
        shardings = WeightShardings(self.mesh, {} if self._pmap else self._annotations(), storage_axes)
        if has_model_axis and MODEL_AXIS not in shardings.axes:
            warn_once(
                f"mesh.model is {self._config.mesh.model}, but no weight is split over that axis. Annotate the model's "
                "weights, give its logical names mesh.rules, or set shard_weights=True."
            )
        return shardings


def _is_own(device: Any) -> bool:
    return device.process_index == jax.process_index()
