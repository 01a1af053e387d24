"""`jtrain preview`: a picture of the first training batches, as the model sees them."""

import logging

from jtrain.config.loading import ConfigLike
from jtrain.data.formats.images import encode_png
from jtrain.data.pipeline.batches import BatchReader
from jtrain.reporting.pictures import Gallery, draw_contact_sheet
from jtrain.storage.run_folder import PathLike, RunFolder
from jtrain.training.job import Job

logger = logging.getLogger(__name__)

_BATCHES = 4
_EXAMPLES_PER_BATCH = 12


def preview(config: ConfigLike, workdir: PathLike) -> str:
    """Write preview.png, with augmentation and padding, and return its path."""
    job = Job(config, check_start=False)
    logger.info("Data: %s", job.summary()["Data"])
    read = BatchReader(job.training, job.plan, range(_EXAMPLES_PER_BATCH), job.config.settings.seed)
    galleries = []
    for step in range(_BATCHES):
        batch = read(step)
        examples = [{name: x[row] for name, x in batch.items()} for row in range(batch["mask"].sum())]
        title = f"Step {step + 1}: {len(examples)} of its {len(job.plan[step])} examples"
        galleries.append(Gallery(title, [job.recipe.picture(example) for example in examples]))
    return RunFolder(RunFolder(workdir).path).write("preview.png", encode_png(draw_contact_sheet(galleries)))
