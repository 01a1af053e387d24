"""A picture of the first training batches, as the model sees them."""

import logging

from jtrain.core import runtime
from jtrain.core.config import ConfigLike, get_config
from jtrain.core.job import Job
from jtrain.data.batches import BatchReader
from jtrain.data.images import encode_png
from jtrain.runs.folder import PathLike, RunFolder, write_whole
from jtrain.runs.pictures import Gallery, draw_sheet

logger = logging.getLogger(__name__)

_BATCHES = 4
_EXAMPLES_A_BATCH = 12


def preview(config: ConfigLike, workdir: PathLike) -> str:
    """Write preview.png, with augmentation and padding, and return its path."""
    config = get_config(config)
    runtime.start(config)
    job = Job(config)
    logger.info("Data: %s", job.facts()["Data"])
    read = BatchReader(job.training, job.plan, range(_EXAMPLES_A_BATCH), config.seed)
    galleries = []
    for step in range(_BATCHES):
        batch = read(step)
        examples = [{name: x[row] for name, x in batch.items()} for row in range(batch["mask"].sum())]
        title = f"Step {step + 1}: {len(examples)} of its {len(job.plan[step])} examples"
        galleries.append(Gallery(title, [job.recipe.picture(example) for example in examples]))
    file = RunFolder(workdir).path / "preview.png"
    write_whole(file, encode_png(draw_sheet(galleries)))
    return str(file)
