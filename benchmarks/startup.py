"""python -m benchmarks.startup: the time and memory from launch to the first batch, on large OCR data sets.

The images are hard links to a thousand files, so a million rows need little disk, and are read from the page cache.
"""

import argparse
import json
import os
import random
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

# The number of rows, and each image's height and width.
CASES = [(100_000, (32, 160)), (100_000, (128, 640)), (1_000_000, (32, 160))]
_DISTINCT_IMAGES = 1000
_FIRST_BATCH = """
import sys, jtrain
from jtrain.runtime import process
from jtrain.training.job import Job
with process.tuned_process():
    job = Job(jtrain.get_config("ocr", {"data.train": sys.argv[1]}))
    job.record(), job.data.reader()(0)
"""


def write_data(folder: Path, rows: int, shape: tuple[int, int]) -> tuple[Path, int]:
    """Return an annotation file, and the size of one of its images."""
    pixels = np.random.default_rng(0)
    letters = random.Random(0)
    originals = [folder / f"{index}.jpg" for index in range(_DISTINCT_IMAGES)]
    for original in originals:
        Image.fromarray(pixels.integers(0, 256, shape, np.uint8)).save(original)
    with (folder / "lines.txt").open("w") as file:
        for row in range(rows):
            group, index = divmod(row, _DISTINCT_IMAGES)
            (folder / str(group)).mkdir(exist_ok=True)
            os.link(originals[index], folder / f"{group}/{index}.jpg")
            file.write(f"{group}/{index}.jpg\t{''.join(letters.choices(string.ascii_letters, k=15))}\n")
    return folder / "lines.txt", originals[0].stat().st_size


def measure(address: str, cache: Path) -> dict[str, float]:
    began = time.perf_counter()
    command = [sys.executable, "-c", _FIRST_BATCH, address]
    process = os.posix_spawn(sys.executable, command, os.environ | {"JTRAIN_CACHE": str(cache)})
    _, status, usage = os.wait4(process, 0)
    if status:
        raise SystemExit(f"Reading {address} has failed.")
    return {"seconds": round(time.perf_counter() - began, 1), "peak_mb": round(usage.ru_maxrss / 1024)}


def main() -> None:
    argparse.ArgumentParser("python -m benchmarks.startup", description=__doc__.partition(": ")[2]).parse_args()
    for case, (rows, shape) in enumerate(CASES):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            file, image_bytes = write_data(folder, rows, shape)
            addresses = {"files": str(file)}
            if case == 0:
                pack = ["pack", "--config=ocr", f"--config.data.train={file}", f"{folder}/packed"]
                cache = os.environ | {"JTRAIN_CACHE": f"{folder}/pack-cache"}
                subprocess.run([sys.executable, "-m", "jtrain.main", *pack], check=True, env=cache)
                addresses["packed"] = f"tfds:{folder}/packed:train"
            for form, address in addresses.items():
                starts = {start: measure(address, folder / "cache") for start in ("first", "later")}
                print(json.dumps({"rows": rows, "image_bytes": image_bytes, "form": form} | starts), flush=True)


if __name__ == "__main__":
    main()
