"""Finds the images, scenes and OCR tokens that go with a file of questions.

`data.images`, `data.scenes` and `data.tokens` belong to `data.train` or, if that is not set, to `data.valid`. The other
splits have keys of their own, such as `data.test_images`.
"""

import os

from jtrain.errors import InputError
from jtrain.recipes.clevr.config import ClevrDataConfig


def is_hdf5(path: str) -> bool:
    return path.lower().endswith((".h5", ".hdf5"))


def find_companion(data: ClevrDataConfig, name: str, kind: str) -> str:
    """Return the path of the `images`, `scenes` or `tokens` for the questions at `data.NAME`."""
    file, key = getattr(data, name), kind if name == "train" else f"{name}_{kind}"
    found, main = getattr(data, key), getattr(data, kind)
    is_main_file = file == (data.train or data.valid)
    if kind != "images":
        found = found or (is_main_file and main) or (kind == "scenes" and _usual_scenes(file))
    elif name == ("train" if data.train else "valid"):
        found = found or main or data.root or usual_images(file)
    else:
        # One folder can serve two splits, because its files have names. One file of features cannot.
        found = found or usual_images(file) or ((is_main_file or os.path.isdir(main or "")) and main) or data.root
    if not found:
        raise InputError(f"Where are the {kind} of {file}? Name them in data.{key}.")
    return found


def usual_images(questions_file: str) -> str | None:
    """Look where the original's guide puts a split's features, and where CLEVR's archive has its images."""
    folder, name = os.path.split(os.path.abspath(questions_file))
    for split in ("train", "val", "test"):
        if split in name.replace(".", "_").split("_"):
            for path in (f"{split}_features.h5", f"images/{split}", f"../images/{split}"):
                if os.path.exists(path := os.path.normpath(f"{folder}/{path}")):
                    return path
    return None


def _usual_scenes(expressions_file: str) -> str | None:
    """Look beside the expressions, and where CLEVR-Ref+'s archive has its scenes."""
    folder, name = os.path.split(os.path.abspath(expressions_file))
    paths = [os.path.join(parent, name.replace("refexps", "scenes")) for parent in (folder, f"{folder}/../scenes")]
    return next(filter(os.path.isfile, paths), None) if "refexps" in name else None
