"""python -m benchmarks.classify_starts FOLDER START: fine-tune one start on chest X-rays, over three seeds."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

import jtrain

_RATE = "optimizer.learning_rate"
_RATES = (3e-5, 1e-4, 3e-4, 1e-3)
_SEEDS = range(3)
_AS_IT_IS = "chexpert_small"


def valid_auroc(run: jtrain.Run) -> float:
    """Return that of the best checkpoint. A run that has diverged has none."""
    return max(row["auroc"] or 0 for row in run.history if row["split"] == "valid")


def train(config: ConfigDict, seed: int, folder: Path) -> jtrain.Run:
    run = jtrain.train(jtrain.get_config(config, {"seed": seed}), tempfile.mkdtemp(dir=folder))
    print(json.dumps({"seed": seed, "rate": config.optimizer.learning_rate, "valid": valid_auroc(run)}), flush=True)
    return run


def compare(start: str, keys: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Unless it is given, choose the rate on the first seed's validation score. Only its runs see the test set."""
    first_seed, *other_seeds = _SEEDS
    if start == _AS_IT_IS:
        configs = [jtrain.get_config(start, keys)]
    else:
        data = jtrain.get_config(_AS_IT_IS).data
        keys = {"model.pretrained": start, "data.tasks": data.tasks, "data.blank": data.blank, "data.size": 128} | keys
        rates = [keys[_RATE]] if _RATE in keys else _RATES
        configs = [jtrain.get_config("classify_finetune", keys | {_RATE: rate}) for rate in rates]
    best = max((train(config, first_seed, folder) for config in configs), key=valid_auroc)
    runs = [best, *(train(best.config, seed, folder) for seed in other_seeds)]
    return {
        "start": start,
        "rate": best.config.optimizer.learning_rate,
        "valid": [valid_auroc(run) for run in runs],
        "test": [run.evaluate(split="test")["auroc"] for run in runs],
        "test_of_ensemble": jtrain.Ensemble(runs).evaluate(split="test")["auroc"],
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.classify_starts", description=__doc__.partition(": ")[2])
    parser.add_argument("folder", type=Path, help="with train.csv, valid.csv and test.csv in CheXpert's form")
    parser.add_argument("start", help=f"a value of model.pretrained, or {_AS_IT_IS} for that config as it is")
    parser.add_argument("keys", metavar="KEY=VALUE", nargs="*", help="changes to the config")
    given = parser.parse_args()
    keys: dict[str, Any] = {f"data.{split}": given.folder / f"{split}.csv" for split in ("train", "valid", "test")}
    keys |= dict(key.split("=", 1) for key in given.keys)
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(compare(given.start, keys, Path(folder))))


if __name__ == "__main__":
    main()
