"""The same work on all devices at once, and on one device in as many updates."""

from typing import Any

import jax

import jtrain
from benchmarks.speed import ocr
from benchmarks.support import measures
from benchmarks.support.options import Options
from benchmarks.support.updates import compile_update
from jtrain.runtime import process
from jtrain.training.job import Job


@process.tuned_process()
def run(options: Options) -> dict[str, Any]:
    """A CPU is split into two devices, which share its cores. There the ideal `ratio` is 1, not the device count."""
    jax.config.update("jax_num_cpu_devices", 2)
    config = jtrain.get_config("ocr_vietocr", {"data.demo_examples": ocr.ROWS, "precision": options.precision})
    count = jax.device_count()
    if count == 1:
        return {"ratio": None, "skipped": "there is one device"}
    together = Job(config)
    alone = Job(config, devices=jax.devices()[:1])
    tokens = len(together.recipe.vocabulary)  # type: ignore[attr-defined]
    update_all, compile_seconds = compile_update(together, ocr.random_batch(count * ocr.ROWS, tokens))
    update_one, _ = compile_update(alone, ocr.random_batch(ocr.ROWS, tokens))
    works = {"ours": update_all, "peer": lambda: [update_one() for _ in range(count)]}
    measures.time_in_turns(works, 1)
    return measures.summarise(measures.time_in_turns(works, 3)) | {
        "compile_seconds": compile_seconds,
        "work": f"`ocr_train` with {ocr.ROWS} lines on each of {count} devices, against {count} updates on one",
        "peer": "jtrain on one device",
    }
