"""Times the VGG-transformer against the vietocr package: one update, prediction, and training from files."""

import logging
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict
from PIL import Image

import jtrain
from benchmarks.support import exclusive, measures, peer
from benchmarks.support.options import Options
from benchmarks.support.updates import time_updates
from jtrain.commands.import_weights import import_weights
from jtrain.data.pipeline.batches import HostBatch
from jtrain.data.vocabulary import END, RESERVED
from jtrain.runtime import process
from jtrain.storage import weights

ROWS = 16
HEIGHT = 32
WIDTH = 160
CHARACTERS = 20
LONG_WIDTH = 512
LONG_CHARACTERS = 40
_UPDATES_PER_EPOCH = 6
_EPOCHS = 3


def train(options: Options) -> dict[str, Any]:
    """Time one update on a random batch."""
    config = jtrain.get_config("ocr_vietocr", {"batch_size": ROWS, "data.demo_examples": ROWS})
    batch = random_batch(ROWS, RESERVED + len(config.data.vocabulary))
    other = _vietocr("update", config, image_shape=[ROWS, 3, HEIGHT, WIDTH], targets=batch["targets"].tolist())
    work = f"{ROWS} lines of {HEIGHT} x {WIDTH} px and {CHARACTERS} characters"
    return time_updates(config, batch, other, options, 7) | {"work": work}


def random_batch(rows: int, tokens: int) -> HostBatch:
    # VietOCR's rows are two longer than their text, so ours get a column of padding to match.
    rng = np.random.default_rng(0)
    targets = np.zeros((rows, CHARACTERS + 2), np.int32)
    targets[:, :CHARACTERS] = rng.integers(RESERVED, tokens, (rows, CHARACTERS))
    targets[:, CHARACTERS] = END
    return {
        "image": rng.integers(0, 256, (rows, HEIGHT, WIDTH, 3), np.uint8),
        "width": np.full(rows, WIDTH, np.int32),
        "targets": targets,
        "mask": np.ones(rows, bool),
    }


@process.tuned_process()
def predict(options: Options, rows: int) -> dict[str, Any]:
    """Time prediction from Pillow images to text, through each side's own predictor."""
    config = jtrain.get_config("ocr_vietocr", {"precision": options.precision})
    pixels = np.random.default_rng(0).integers(0, 256, (rows, HEIGHT, LONG_WIDTH, 3), np.uint8)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        np.save(folder / "lines.npy", pixels)
        with _vietocr("predict", config, folder=name, characters=LONG_CHARACTERS).started(options) as sides:
            run = _imported(config, folder) if sides else _untrained(config, folder)
            lines = [*map(Image.fromarray, pixels)]
            texts: list[list[str]] = []

            def read() -> None:
                texts.append([row["text"] for row in run.predict(lines)])

            first = measures.time_once(read)
            if sides and options.precision == "float32":
                assert {len(text) for text in texts[0]} == {LONG_CHARACTERS}, texts[0]
                same = {"same_texts": sum(map(str.__eq__, texts[0], sides["peer"]("work"))) / rows}
            result = peer.compare(read, sides, 5 if rows > 1 else 15)
    work = f"{rows} {'lines' if rows > 1 else 'line'} of {HEIGHT} x {LONG_WIDTH} px and {LONG_CHARACTERS} characters"
    result |= same if sides and options.precision == "float32" else {}
    return result | {"compile_seconds": round(first - result["ours_seconds"], 1), "work": work}


def _imported(config: ConfigDict, folder: Path) -> "jtrain.Run":
    with np.load(folder / "weights.npz") as tensors:
        (folder / "weights.safetensors").write_bytes(weights.to_safetensors(dict(tensors)))
    import_weights(config, [str(folder / "weights.safetensors")], folder / "run")
    return jtrain.load(folder / "run")


def _untrained(config: ConfigDict, folder: Path) -> "jtrain.Run":
    """Without the peer's weights, which end each text at the right length, `decode.max_length` ends it."""
    keys = {"steps": 0, "data.demo_examples": 1, "decode.max_length": LONG_CHARACTERS + 1}
    return jtrain.train(jtrain.get_config(config, keys), folder / "run")


class _Turns(logging.Handler):
    """Times `jtrain.train` from each logged row to the next, and lets the peers take their turn in between."""

    def __init__(self, sides: dict[str, peer.Ask]) -> None:
        super().__init__()
        self._works = peer.works(sides)
        self._began = 0.0
        self.seconds: dict[str, list[float]] = {side: [] for side in ("ours", *sides)}
        self.compile_seconds = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        words = record.getMessage().split()
        if words[0] == "Compiled":
            self.compile_seconds += float(words[-2])
        if words[0] != "step":
            return
        if self._began:
            self.seconds["ours"].append(time.perf_counter() - self._began)
            for side, work in self._works.items():
                self.seconds[side].append(measures.time_once(work))
            time.sleep(0.25)
        self._began = time.perf_counter()


@process.tuned_process()
def end_to_end(options: Options) -> dict[str, Any]:
    """Time `jtrain.train` against vietocr's `Trainer`, including reading and augmenting JPEG files, and logging."""
    keys: dict[str, Any] = {"model.head": "transformer", "batch_size": ROWS, "precision": options.precision}
    keys |= {"epochs": 1 + _EPOCHS, "log_every": _UPDATES_PER_EPOCH, "data.valid_share": 0}
    with tempfile.TemporaryDirectory() as name:
        config = jtrain.get_config("ocr_vietocr_seq2seq", keys | {"data.train": Path(name, "ours.txt")})
        _write_lines(Path(name), config.data.vocabulary)
        with _vietocr("train", config, folder=name).started(options) as sides:
            turns = _Turns(sides)
            logging.getLogger("jtrain").addHandler(turns)
            with exclusive.alone():
                jtrain.train(config, Path(name, "run"))
            result = peer.conclude(turns.seconds, sides)
    work = f"{_UPDATES_PER_EPOCH} updates of {ROWS} lines, from JPEG files, with augmentation and logging"
    return result | {"compile_seconds": turns.compile_seconds, "work": work}


def _write_lines(folder: Path, vocabulary: str) -> None:
    """Write images of several sizes that all scale to `WIDTH`, since VietOCR drops any width's partial batch."""
    rng = np.random.default_rng(0)
    rows = []
    for number in range(ROWS * _UPDATES_PER_EPOCH + 1):
        height = int(rng.integers(40, 80))
        pixels = rng.integers(0, 256, (height, height * (WIDTH - 5) // HEIGHT, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.jpg")
        rows.append(f"{number}.jpg\t{''.join(rng.choice([*filter(str.isalnum, vocabulary)], CHARACTERS))}\n")
    # VietOCR loses the last row.
    (folder / "ours.txt").write_text("".join(rows[:-1]), "utf-8")
    (folder / "theirs.txt").write_text("".join(rows), "utf-8")


def _vietocr(task: str, config: ConfigDict, **settings: Any) -> peer.Peer:
    model = config.model
    data = config.data
    theirs = {
        "vocab": data.vocabulary,
        "backbone": "vgg19_bn",
        "cnn": {"pretrained": False, "ss": model.pools, "ks": model.pools, "hidden": model.features},
        "seq_modeling": "transformer",
        "transformer": {
            "d_model": model.features,
            "nhead": model.heads,
            "num_encoder_layers": model.encoder_layers,
            "num_decoder_layers": model.decoder_layers,
            "dim_feedforward": model.feedforward,
            "max_seq_length": 1024,
            "pos_dropout": model.dropout,
            "trans_dropout": model.dropout,
        },
        "weights": "weights.pth",
        "predictor": {"beamsearch": False},
        "dataset": {"name": "data", "data_root": ".", "train_annotation": "theirs.txt", "valid_annotation": None}
        | {"image_height": data.height, "image_min_width": data.min_width, "image_max_width": data.max_width},
        "dataloader": {"num_workers": 0},
        "aug": {"image_aug": True, "masked_language_model": True},
        "optimizer": {"max_lr": config.optimizer.learning_rate, "pct_start": config.optimizer.peak_at},
        "trainer": {"batch_size": ROWS, "iters": 1000, "print_every": _UPDATES_PER_EPOCH, "log": "./train.log"}
        | dict.fromkeys(("valid_every", "checkpoint", "export", "metrics")),
    }
    return peer.Peer("vietocr", "vietocr_package", settings | {"task": task, "config": theirs})
