"""Heavy packages are imported only when they are needed."""

import json
import subprocess
import sys
from pathlib import Path

from jtrain.config.files import shipped_configs
from jtrain.contract.registry import built_in_recipes
from tests.support import TINY_OCR, write_lines

CASE = Path(__file__).with_name("format_1")
NEEDED_FOR_TRAINING_OCR = {"cv2", "grain", "matplotlib", "tensorboard"}
HEAVY = NEEDED_FOR_TRAINING_OCR | {
    *("array_record", "gcsfs", "h5py", "huggingface_hub", "lmdb", "onnx", "pydicom", "scipy.ndimage", "scipy.stats"),
    *("lxml", "onnxruntime", "pyarrow", "pypdfium2", "rapidocr", "sklearn", "tensorflow_datasets", "torch"),
}


def heavy_imports(code, heavy=HEAVY):
    script = f"import json, sys, jtrain\n{code}\nprint(json.dumps([*sys.modules]))"
    return heavy & set(json.loads(subprocess.check_output([sys.executable, "-c", script]).splitlines()[-1]))


def test_no_recipe_imports_one_by_itself():
    assert not heavy_imports("\n".join(f"import jtrain.recipes.{name}.recipe" for name in built_in_recipes()))


def test_a_mistyped_key_is_reported_without_importing_jax():
    commands = [[f"--config={name}"] for name in shipped_configs()] + [["predict", str(CASE / "run"), "line.png"]]
    code = f"from jtrain.main import main\nassert all(main([*x, '--config.sed=1']) == 2 for x in {commands})"
    assert not heavy_imports(code, {"jax"})


def test_predicting_imports_none_of_the_training_libraries():
    code = f"from jtrain.main import main\nassert main(['predict', {str(CASE / 'run')!r}, {str(CASE / 'img')!r}]) == 0"
    assert not heavy_imports(code, HEAVY | {"optax", "loky", "jinja2"})


def test_training_on_image_files_imports_no_other_formats_package(tmp_path):
    keys = TINY_OCR | {"data.train": str(write_lines(tmp_path)), "data.valid_share": 0, "steps": 1}
    imported = heavy_imports(f"jtrain.train(jtrain.get_config('ocr', {keys}), {str(tmp_path / 'run')!r})")
    assert imported - {"array_record"} == NEEDED_FOR_TRAINING_OCR  # Grain imports ArrayRecord.
