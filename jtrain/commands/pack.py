"""`jtrain pack`: writing a recipe's data as a sharded TFDS data set."""

import logging
import os
import re
import shlex
from pathlib import Path

from jtrain.config.loading import ConfigLike, resolve_config
from jtrain.data.formats import packs, records
from jtrain.errors import InputError
from jtrain.storage.output_file import check_writable, writing_output
from jtrain.storage.run_folder import PathLike, RunFolder, writing

logger = logging.getLogger(__name__)


def pack(config: ConfigLike, folder: PathLike) -> None:
    """Write the data that `config` names, so that training on the result gives the same bits."""
    if "://" in os.fspath(folder):
        raise InputError(f"pack writes to a local folder. Pack there, then copy it to {folder}.")
    target = Path(os.path.realpath(os.path.expanduser(folder)))
    # Not even a pack is replaced: a run may be reading it, and its loose files may be gone.
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise InputError(f"{folder} exists and is not empty. Name a new folder.")
    with writing_output(folder, "folder"):
        check_writable(RunFolder(target.parent))
    recipe = resolve_config(config).create_recipe()
    splits = recipe.records()
    # ArrayRecord's writer reports a full disk as a RuntimeError.
    with writing(target, (OSError, RuntimeError), "Put that right, or name another folder."):
        sizes = packs.write_splits(target, re.sub(r"\W", "_", recipe.config.recipe.lower()), splits)
    flags = [f"--config.data.{split}={records.PREFIX}{folder}:{split}" for split in sizes]
    logger.info("Packed %s.", " and ".join(f"{size:,} {split} records" for split, size in sizes.items()))
    logger.info("Train on them with: %s", shlex.join(flags))
