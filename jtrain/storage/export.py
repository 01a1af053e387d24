"""Writing an export: a folder of weights, with all that is needed to use them."""

import logging
import os
from collections.abc import Iterable

from jtrain.errors import InputError
from jtrain.storage import weights
from jtrain.storage.output_file import OutputFile, check_writable, write_together, writing_output
from jtrain.storage.run_folder import RunFolder, RunRecord
from jtrain.storage.weights import Weights

logger = logging.getLogger(__name__)


def write_export(
    folder: RunFolder, record: RunRecord, tensors: Weights, programs: Iterable[tuple[str, bytes]] = ()
) -> None:
    """Write weights, their record and any programs as a folder that `load` opens. It replaces no other files."""
    content = weights.to_safetensors(tensors)
    with writing_output(folder.name, "folder"):
        check_writable(folder)  # Making the programs takes long.
        found = OutputFile(folder, folder.weights_file.name, "folder").read()
        holds_model = found is not None or folder.config_file.exists()
    if holds_model and found != content:
        raise InputError(f"{folder} already holds another model. Name a new folder, or delete that one.")
    extras = dict(programs)
    files = {folder.weights_file.name: content} | record.as_files() | extras
    write_together(folder, files, "folder")
    logger.info("Wrote %d tensors to %s.", len(tensors), folder)
    for name in extras:
        logger.info("Wrote %s.", os.path.join(folder.name, name))
