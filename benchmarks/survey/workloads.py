"""Each recipe's data, written as a user's files. It is drawn at random, in sizes that nothing was tuned to."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile
from PIL import Image, ImageDraw, ImageFont

from jtrain.recipes.csg import language
from jtrain.reporting.pictures import font_folder

_NOUNS = ["dog", "horse", "man", "bird", "table", "door", "rain", "train", "kettle"]
_WORDS = [*_NOUNS, "a", "the", "red", "blue", "sits", "runs", "under", "beside", "two", "large", "slowly"]
_CLEVR_SIZE = (480, 320)
_A4 = (2480, 3508)


class Files(NamedTuple):
    """One split, on the disk."""

    address: str | None
    """What `data.train` or `data.valid` is given, or None for the built-in data."""
    inputs: list[str]
    """What `predict` is given."""


class Workload(NamedTuple):
    config: str
    write: Callable[[Path, int, np.random.Generator], Files]
    small: int
    large: int
    """The number of training examples, which are also predicted. Validation has a quarter as many."""
    predict_keys: dict[str, Any] = {}  # noqa: RUF012


def _sentence(rng: np.random.Generator, most: int) -> str:
    return " ".join(rng.choice(_WORDS, rng.integers(2, most + 1)))


def _font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(font_folder() / "DejaVuSerif.ttf", size)


def _listing(file: Path, rows: list[str]) -> str:
    file.write_text("\n".join(rows) + "\n")
    return str(file)


def _photo(rng: np.random.Generator, size: tuple[int, int]) -> Image.Image:
    return Image.fromarray(rng.integers(0, 256, (12, 16, 3), np.uint8)).resize(size, Image.Resampling.BILINEAR)


def _lines(folder: Path, count: int, rng: np.random.Generator) -> Files:
    font = _font(29)
    rows = []
    (folder / "images").mkdir()
    for number in range(count):
        text = f"{_sentence(rng, 6)} {rng.integers(10_000)}"
        line = Image.new("L", (round(font.getlength(text)) + 18, 45), int(rng.integers(200, 256)))
        ImageDraw.Draw(line).text((9, 22), text, 20, font, "lm")
        line.save(folder / f"images/{number}.jpg")
        rows.append(f"images/{number}.jpg\t{text}")
    return Files(_listing(folder / "lines.txt", rows), [str(folder / "images")])


def _photos(folder: Path, count: int, rng: np.random.Generator) -> Files:
    for number in range(count):
        kind = folder / _NOUNS[number % 5]
        kind.mkdir(exist_ok=True)
        _photo(rng, (500, 375)).save(kind / f"{number}.jpg")
    return Files(str(folder), [str(folder)])


def _clips(folder: Path, count: int, rng: np.random.Generator) -> Files:
    rate = 22_050
    rows = ["file_name,caption"]
    for number in range(count):
        samples = rng.integers(-3000, 3000, int(rng.uniform(2, 7) * rate), np.int16)
        soundfile.write(folder / f"{number}.wav", samples, rate)
        rows += [f"{number}.wav,{_sentence(rng, 12)}" for _ in range(3)]
    return Files(_listing(folder / "captions.csv", rows), [str(folder)])


def _scenes(folder: Path, count: int, rng: np.random.Generator) -> Files:
    """CLEVR's questions need programs that fit their scenes, so training takes built-in ones."""
    for number in range(count):
        _photo(rng, _CLEVR_SIZE).save(folder / f"{number}.jpg")
    return Files(None, [str(folder)])


def _layouts(folder: Path, count: int, rng: np.random.Generator) -> Files:
    sentences = [_sentence(rng, 12) for _ in range(count)]
    annotations: list[dict[str, Any]] = []
    for number, sentence in enumerate(sentences):
        annotations.append({"image_id": number, "caption": sentence})
        for box in rng.integers(60, 240, (rng.integers(1, 5), 4)).tolist():
            annotations.append(
                {"image_id": number, "category_id": int(rng.integers(len(_NOUNS))), "bbox": box, "iscrowd": 0}
            )
    content = {
        "images": [{"id": number, "width": 640, "height": 480} for number in range(count)],
        "categories": [{"id": number, "name": name} for number, name in enumerate(_NOUNS)],
        "annotations": annotations,
    }
    (folder / "captions.json").write_text(json.dumps(content))
    return Files(str(folder / "captions.json"), [_listing(folder / "sentences.txt", sentences)])


def _programs(folder: Path, count: int, rng: np.random.Generator) -> Files:
    primitives = np.array([name for name in language.token_names() if "(" in name])
    rows = [
        rng.choice(primitives) + "".join(f"{x}+" for x in rng.choice(primitives, rng.integers(1, 4)))
        for _ in range(count)
    ]
    file = _listing(folder / "programs.txt", rows)
    return Files(file, [file])


def _table(folder: Path, count: int, rng: np.random.Generator) -> Files:
    numbers = rng.normal(size=(count, 11)).round(3)
    rows = [",".join([*map(str, row), "yes" if row[0] > row[1] else "no"]) for row in numbers.tolist()]
    file = _listing(folder / "table.csv", [",".join([*_WORDS[:11], "answer"]), *rows])
    return Files(file, [file])


def write_pages(folder: Path, count: int, rng: np.random.Generator) -> Files:
    """Type A4 pages of 45 lines, at 300 dpi."""
    font = _font(44)
    for number in range(count):
        page = Image.new("L", _A4, 245)
        text = "\n".join(f"{_sentence(rng, 8)} {_sentence(rng, 7)}" for _ in range(45))
        ImageDraw.Draw(page).multiline_text((230, 240), text, 25, font, spacing=24)
        page.save(folder / f"{number}.png")
    return Files(None, [str(folder)])


WORKLOADS = {
    "ocr": Workload("ocr", _lines, 70, 5000),
    "classify": Workload("classify", _photos, 70, 5000),
    "caption": Workload("caption", _clips, 40, 1100),
    "clevr": Workload("clevr_engine", _scenes, 30, 1500, {"predict.program": "count filter_color[red] scene"}),
    "layout": Workload("layout", _layouts, 70, 2000),
    "csg": Workload("csg", _programs, 12, 200),
    "mlp": Workload("fizzbuzz", _table, 150, 150_000),
}
