"""Multi-host training: connecting the processes, and running side effects on the first host only."""

import zlib
from collections.abc import Callable

import jax
import numpy as np
from jax.experimental import multihost_utils

from jtrain.errors import InputError, TrainingError
from jtrain.schema.core import HostsConfig

_SHARED_ERRORS = (InputError, TrainingError)


def connect(config: HostsConfig) -> None:
    """Join the other hosts, if the config names any. JAX's cluster detection runs only when asked for."""
    explicit = (config.coordinator, config.count, config.id)
    if jax.distributed.is_initialized() or (not config.detect and explicit == (None, None, None)):
        return
    if not config.detect and None in explicit:
        raise InputError("Give all of hosts.coordinator, hosts.count and hosts.id, or else set hosts.detect=True.")
    if config.id is not None and config.count is not None and config.id >= config.count:
        raise InputError(f"hosts.id is {config.id}, but {config.count} hosts have ids 0 to {config.count - 1}.")
    if config.coordinator is not None and not config.coordinator.rpartition(":")[2].isdigit():
        raise InputError(f"hosts.coordinator is {config.coordinator!r}, but must be HOST:PORT.")
    jax.distributed.initialize(
        *explicit,
        cluster_detection_method=None if config.detect else "deactivate",
        # By default, the coordinator listens on every interface.
        coordinator_bind_address=config.bind or config.coordinator,
    )


def is_first() -> bool:
    """Tell whether this is host 0, which writes the logs and the report."""
    return jax.process_index() == 0


def is_quiet() -> bool:
    """Tell whether this host leaves the messages to the first. Unlike `is_first`, this does not start JAX's backend."""
    return jax.distributed.is_initialized() and not is_first()


def on_first(action: Callable[[], object]) -> None:
    """Run `action` on the first host while the others wait. If it fails there, it fails on all."""
    if jax.process_count() == 1:
        action()
        return
    failure = None
    try:
        if is_first():
            action()
    except _SHARED_ERRORS as error:
        failure = error
    kind = int(multihost_utils.broadcast_one_to_all(np.int32(_SHARED_ERRORS.index(type(failure)) if failure else -1)))
    if kind >= 0:
        raise failure or _SHARED_ERRORS[kind]("Host 0 has stopped; its output says why.")


def agree(text: str) -> bool:
    """Tell whether all hosts hold the same text."""
    if jax.process_count() == 1:
        return True
    checksums = multihost_utils.process_allgather(np.uint32(zlib.crc32(text.encode())))
    return len(set(checksums.tolist())) == 1
