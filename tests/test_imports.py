"""Heavy packages are imported only when they are needed."""

import json
import subprocess
import sys

from jtrain.contract.registry import built_in_recipes
from tests.support import TINY_OCR, write_lines

NEEDED_FOR_TRAINING_OCR = {"cv2", "grain", "matplotlib", "tensorboard"}
HEAVY = NEEDED_FOR_TRAINING_OCR | {
    *("array_record", "gcsfs", "h5py", "huggingface_hub", "lmdb", "onnx", "pydicom", "scipy.ndimage", "scipy.stats"),
    *("sklearn", "tensorflow_datasets", "torch"),
}


def heavy_imports(code):
    script = f"import json, sys, jtrain\n{code}\nprint(json.dumps([*sys.modules]))"
    return HEAVY & set(json.loads(subprocess.check_output([sys.executable, "-c", script])))


def test_no_recipe_imports_one_by_itself():
    assert not heavy_imports("\n".join(f"jtrain.default_config({name!r})" for name in built_in_recipes()))


def test_training_on_image_files_imports_no_other_formats_package(tmp_path):
    keys = TINY_OCR | {"data.train": str(write_lines(tmp_path)), "data.valid_share": 0, "steps": 1}
    imported = heavy_imports(f"jtrain.train(jtrain.get_config('ocr', {keys}), {str(tmp_path / 'run')!r})")
    assert imported - {"array_record"} == NEEDED_FOR_TRAINING_OCR  # Grain imports ArrayRecord.
