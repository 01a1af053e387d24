"""Writing an export: a folder of weights, with all that is needed to use them."""

import logging
from collections.abc import Iterable

from jtrain.errors import InputError
from jtrain.storage import weights
from jtrain.storage.run_folder import RunFolder, RunRecord, write_atomically
from jtrain.storage.weights import Weights

logger = logging.getLogger(__name__)


def write_export(
    folder: RunFolder, record: RunRecord, tensors: Weights, programs: Iterable[tuple[str, bytes]] = ()
) -> None:
    """Write weights, their record and any programs as a folder that `load` opens. It replaces no other files."""
    content = weights.to_safetensors(tensors)
    is_repeat = folder.weights_file.exists() and folder.weights_file.read_bytes() == content
    if not is_repeat and (folder.weights_file.exists() or folder.config_file.exists()):
        raise InputError(f"{folder} already holds another model. Name a new folder, or delete that one.")
    files = dict(programs)
    folder.check_ownership(record, files)
    write_atomically(folder.weights_file, content)
    folder.write_record(record)
    logger.info("Wrote %d tensors to %s.", len(tensors), folder)
    for name, program in files.items():
        logger.info("Wrote %s.", folder.write(name, program))
