"""Reading real receipt lines from files: `ocr_print` and `latin_print`, against Tesseract and PP-OCRv6."""

import os
import shutil
from collections.abc import Callable
from typing import Any

import jtrain
from benchmarks.support import measures, ocr_readers, real_lines
from benchmarks.support.options import Options
from jtrain.data.cache import cache_folder
from jtrain.recipes.ocr.evaluate import score_lines
from jtrain.runtime import process

_BY_CTC = {"decode.method": "ctc"}


@process.tuned_process()
def run(options: Options) -> dict[str, Any]:
    """Compare speed and CER. Unless `options.run` names a trained run, `ocr_print` is trained first and cached."""
    folder = options.run
    if not (real_lines.ocr_folder() / "sroie_lines.tar.xz").is_file():
        return {"ratio": None, "skipped": "JTRAIN_DATA does not name a folder with ocr/sroie_lines.tar.xz"}
    if options.offline and not shutil.which("tesseract"):
        return {"ratio": None, "skipped": "Tesseract is not installed"}
    data = real_lines.unpack("sroie_lines")
    if folder is None:
        folder = os.fspath(cache_folder() / "benchmarks" / "ocr_print")
        keys = {"data.train": data / "train.txt", "data.valid": data / "val.txt"}
        jtrain.train(jtrain.get_config("ocr_print", keys), folder)
    lines = real_lines.read_list(data / "val.txt")
    paths = [*lines]
    cers: dict[str, float] = {}

    def predict(model: jtrain.Run) -> Callable[[], list[str]]:
        return lambda: [row["text"] for row in model.predict(paths)]

    def score(side: str, texts: list[str]) -> None:
        # The labels are in capitals whatever the print, which a reader that was not trained on them cannot know.
        cers[f"{side}_cer"] = round(score_lines([*lines.values()], [text.upper() for text in texts])["cer"], 4)

    with ocr_readers.tesseract(paths) as tesseract:
        readers = {
            "ours": predict(jtrain.load(folder, overrides=_BY_CTC)),
            "joint": predict(jtrain.load(folder, overrides={"decode.method": "joint"})),
            "pretrained": predict(jtrain.load("latin_print")),
            "peer": tesseract.read,
        }
        for side, read in readers.items():  # This also warms them up.
            score(side, read())
        _run_command(folder, paths)
        seconds = measures.time_in_turns({**readers, "command": lambda: _run_command(folder, paths)}, 5)
    if not options.offline:
        with ocr_readers.ppocr(paths) as ppocr:  # It takes most of a minute, so it has one turn.
            seconds["ppocr"] = [measures.time_once(lambda: score("ppocr", ppocr.read()))]
    timing = measures.summarise(seconds)
    others = [side for side in seconds if side not in ("ours", "peer")]
    return timing | {
        **{f"{side}_lines_per_second": round(len(paths) / timing[f"{side}_seconds"]) for side in seconds},
        **cers,
        **{f"{side}_ratio": round(timing["peer_seconds"] / timing[f"{side}_seconds"], 3) for side in others},
        "ours_command_seconds": timing["command_seconds"],
        "work": f"{len(paths)} lines",
        "peer": tesseract.name,
    }


def _run_command(folder: str, paths: list[str]) -> None:
    flags = [f"--config.{key}={value}" for key, value in _BY_CTC.items()]
    ocr_readers.jtrain_predict([folder, *paths, *flags])
