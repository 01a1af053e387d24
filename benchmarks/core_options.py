"""python -m benchmarks.core_options [CONFIG...]: time an update with each core option, against a plain one."""

import argparse
import statistics
import time
from typing import Any

import jax

import jtrain
from benchmarks.support.updates import compile_update
from jtrain.runtime import process
from jtrain.training.job import Job

OPTIONS: dict[str, dict[str, Any]] = {
    "plain": {},
    "accumulate": {"optimizer.accumulate": 2},
    "pmap": {"parallel": "pmap"},
    "remat": {"remat": True},
    "shard_weights": {"shard_weights": True},
    "groups": {"optimizer.groups": [{"match": "bias", "weight_decay": 0.0}, {"match": "kernel", "beta1": 0.8}]},
    "bfloat16": {"precision": "bfloat16"},
}
_ROUNDS = 9


@process.tuned_process()
def measure(name: str) -> dict[str, float]:
    """Return the CPU-seconds of one update, by option. All get the same rows: twice the config's batch."""
    config = jtrain.get_config(name)
    rows = 2 * config.batch_size
    updates = {}
    for option, keys in OPTIONS.items():
        parts = keys.get("optimizer.accumulate", 1)
        sizes = {"optimizer.accumulate": parts, "batch_size": rows // parts}
        job = Job(jtrain.get_config(config, keys | sizes), check_start=False)
        updates[option], _ = compile_update(job, job.data.reader()(0))
    seconds: dict[str, list[float]] = {option: [] for option in updates}
    for _ in range(_ROUNDS):
        for option, update in updates.items():
            began = time.process_time()
            update()
            seconds[option].append(time.process_time() - began)
    return {option: statistics.median(times) for option, times in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.core_options", description=__doc__.partition(": ")[2])
    parser.add_argument("configs", metavar="CONFIG", nargs="*", default=["ocr"], help="default: ocr")
    parser.add_argument("--devices", type=int, default=1, help="how many devices a CPU is split into; default: 1")
    given = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", given.devices)
    print(f"| Config | Devices | Plain, CPU s | {' | '.join([*OPTIONS][1:])} |\n|---{'|--:' * (len(OPTIONS) + 1)}|")
    for name in given.configs:
        plain, *others = measure(name).values()
        ratios = " | ".join(f"{seconds / plain:.2f}" for seconds in others)
        print(f"| `{name}` | {jax.device_count()} | {plain:.2f} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
