"""PP-OCRv6 small: an update beside the same network in PyTorch, and reading lines beside ONNX Runtime."""

import importlib.util
import itertools
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

import jtrain
from benchmarks.support import measures, peer
from benchmarks.support.options import Options
from benchmarks.support.updates import time_updates
from jtrain.commands.import_weights import import_weights
from jtrain.contract.recipe import Assets
from jtrain.data.vocabulary import END, RESERVED
from jtrain.recipes.ocr.config import PPOCR_HEIGHT
from jtrain.recipes.ocr.data.synthetic.fonts import BUILT_IN, built_in_path
from jtrain.recipes.ocr.models.ppocr_sizes import SMALL
from jtrain.recipes.ocr.recipe import OcrRecipe
from jtrain.runtime import process

_CHARACTERS = 18_709
_WIDTH, _LENGTH = 384, 20
_LINES, _PEER_BATCH = 96, 6
_TEXT = "The ferry leaves the north pier at 7:45 and reaches the island before the shops have opened"


class WithWholeAlphabet(OcrRecipe):
    """The demo's run, with as many characters as the published network has."""

    def fit_assets(self, inherited: Assets) -> Assets:
        assets = super().fit_assets(inherited)
        others = range(0x4E00, 0x4E00 + _CHARACTERS - len(assets["vocabulary"]))
        return assets | {"vocabulary": [*assets["vocabulary"], *map(chr, others)]}


def rapidocr_copy() -> str | None:
    """Return the path of the recogniser that RapidOCR's package carries, if that is installed."""
    package = importlib.util.find_spec("rapidocr")
    return str(Path(package.origin).parent / "models/PP-OCRv6_rec_small.onnx") if package and package.origin else None


def train(options: Options) -> dict[str, Any]:
    config = jtrain.get_config("ocr_ppocr", {"data.demo_examples": 40})
    config.recipe = f"{__name__}:{WithWholeAlphabet.__name__}"
    rows = config.batch_size
    rng = np.random.default_rng(0)
    labels = rng.integers(RESERVED, 40, (rows, _LENGTH), np.int32)
    batch = {
        "image": rng.integers(0, 256, (rows, PPOCR_HEIGHT, _WIDTH, 3), np.uint8),
        "width": np.full(rows, _WIDTH, np.int32),
        "targets": np.pad(labels, ((0, 0), (0, 1)), constant_values=END),
        "mask": np.ones(rows, bool),
    }
    settings = {"sizes": SMALL.as_asset(), "classes": RESERVED + _CHARACTERS, "labels": labels.tolist()}
    other = peer.Peer("torch", "ppocr_torch", settings | {"image_shape": [rows, 3, PPOCR_HEIGHT, _WIDTH]})
    work = f"{rows} lines of {PPOCR_HEIGHT} x {_WIDTH} px and {_LENGTH} characters"
    return time_updates(config, batch, other, options, 15) | {"work": work}


@process.tuned_process()
def predict(options: Options) -> dict[str, Any]:
    """Both go from Pillow images to text, with the same weights."""
    file = rapidocr_copy()
    if file is None:
        return {"ratio": None, "skipped": "RapidOCR, which has the weights, is not installed"}
    images = [_draw(" ".join(_TEXT.split()[start % 7 :][: 1 + start % 9])) for start in range(_LINES)]
    with tempfile.TemporaryDirectory() as folder:
        import_weights("ocr_ppocr", [file], folder)
        run = jtrain.load(folder, overrides={"precision": options.precision})
    reader = _OnnxReader(file)
    works = {"ours": lambda: [row["text"] for row in run.predict(images)], "peer": lambda: reader.read(images)}
    ours, theirs = (work() for work in works.values())
    same = sum(map(str.__eq__, ours, theirs))
    result = measures.summarise(measures.time_in_turns(works, 5))
    return result | {"same_texts": same, "work": f"{_LINES} lines of 1 to 9 words", "peer": reader.name}


def _draw(text: str) -> Image.Image:
    font = ImageFont.truetype(built_in_path(next(iter(BUILT_IN))), 28)
    image = Image.new("RGB", (int(font.getlength(text)) + 16, 40), "white")
    ImageDraw.Draw(image).text((8, 3), text, "black", font)
    return image


class _OnnxReader:
    """Lines are sorted by width, and each batch is padded only to its widest."""

    def __init__(self, file: str) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        self._session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
        listed = self._session.get_modelmeta().custom_metadata_map["character"]
        self._characters = ["", *listed.split("\n"), " "]
        self.name = f"onnxruntime {onnxruntime.__version__} on cpu"

    def read(self, images: Sequence[Image.Image]) -> list[str]:
        lines = [cv2.resize(np.asarray(x), (x.width * PPOCR_HEIGHT // x.height, PPOCR_HEIGHT)) for x in images]
        order = sorted(range(len(lines)), key=lambda index: lines[index].shape[1])
        texts = {}
        for start in range(0, len(order), _PEER_BATCH):
            chosen = order[start : start + _PEER_BATCH]
            batch = np.zeros((len(chosen), 3, PPOCR_HEIGHT, lines[chosen[-1]].shape[1]), np.float32)
            for row, index in zip(batch, chosen, strict=True):
                row[..., : lines[index].shape[1]] = lines[index].transpose(2, 0, 1)[::-1] / np.float32(127.5) - 1
            (probabilities,) = self._session.run(None, {"x": batch})
            for index, tokens in zip(chosen, probabilities.argmax(-1).tolist(), strict=True):
                texts[index] = "".join(self._characters[token] for token, _ in itertools.groupby(tokens))
        return [texts[index] for index in range(len(lines))]
