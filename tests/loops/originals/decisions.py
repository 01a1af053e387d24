"""python -m tests.loops.originals.decisions CLONES: store when each original evaluates, saves, slows and stops.

Each original's own loop runs on the scripted scores, with stand-ins for its network and data. CLONES is as for
`python -m tests.loops.originals`, with the CSG fork as `3DCSGNet-fork`.
"""

import ast
import collections
import functools
import importlib
import json
import sys
import tempfile
import types
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from tests.loops import batches, script
from tests.loops.originals import checkouts, classify, clevr, ocr
from tests.loops.originals.checkouts import checkout
from tests.loops.script import INTERVAL, LOSSES, SCORES, STEPS, at

FILE = Path(__file__).parents[1] / "cases" / "decisions.json"
_BATCH = 4


class Diary:
    """Counts an optimiser's steps, and notes at which of them things happen."""

    def __init__(self):
        self.step = 0
        self.notes = collections.defaultdict(list)
        self.weight = torch.nn.Parameter(torch.ones(()))

    def count(self, *_):
        self.step += 1

    def note(self, what, *_, **__):
        self.notes[what].append(self.step)

    def evaluate(self, series=SCORES):
        self.note("evaluated")
        return at(series, self.step)

    def result(self, best, kept=None):
        lowered, evaluated = self.notes["lowered"], self.notes["evaluated"]
        return {"evaluated": evaluated, "lowered": lowered, "best": best, "kept": kept, "last": self.step}


def vietocr(commit, diary):
    with checkout("vietocr", commit):
        from vietocr.model.trainer import Trainer

        trainer = mock.MagicMock(iter=0, num_iters=STEPS, num_epochs=1, print_every=10**6, valid_every=INTERVAL)
        trainer.train_gen.__iter__.return_value = trainer.train_gen.gen.return_value = [None] * STEPS
        trainer.step = lambda _: diary.count() or 0.0
        trainer.validate.return_value = 0.0
        trainer.precision = lambda _: (diary.evaluate(), 0.0)
        trainer.save_weight = trainer.save_weights = functools.partial(diary.note, "saved")
        Trainer.train(trainer)
    return diary.result(diary.notes["saved"][-1])


def classifier(original, diary):
    with checkout(*original), tempfile.TemporaryDirectory() as folder:
        module = importlib.import_module("train")
        defaults = {x.dest: x.default for x in module.TrainArgParser().parser._actions}
        arguments = mock.MagicMock(device="cpu")
        for name, value in defaults.items():
            section, _, key = name.rpartition(".")
            setattr(getattr(arguments, section) if section else arguments, key, value)
        logs, optimiser = arguments.logger_args, arguments.optim_args
        logs.save_dir, logs.iters_per_eval, logs.iters_per_save = Path(folder), *[INTERVAL * _BATCH] * 2
        optimiser.num_epochs, optimiser.start_epoch, optimiser.maximize_metric = 1, 1, True
        arguments.data_args.batch_size = _BATCH
        arguments.model_args.fine_tuning, arguments.model_args.tasks = "full", []
        model = mock.MagicMock(**{"parameters.return_value": [diary.weight], "return_value": (None, None)})
        model.to.return_value = model
        loader = mock.MagicMock(dataset=range(STEPS * _BATCH))
        loader.__iter__.return_value = [(torch.ones(_BATCH), torch.ones(_BATCH))] * STEPS
        evaluator = mock.MagicMock(**{"evaluate_tasks.return_value": ({}, {}), "evaluate.return_value": {}})
        evaluator.evaluate_average_metric = lambda *_: diary.evaluate()
        evaluator.dense_evaluate = lambda *_: {optimiser.metric_name: diary.evaluate()}
        evaluator.get_loss_fn.return_value = lambda *_: 1 * diary.weight
        stand_ins = {"Logger": mock.MagicMock(), "Evaluator": lambda *_, **__: evaluator}
        stand_ins |= {"Predictor": mock.MagicMock(**{"return_value.predict.return_value": (None, None)})}
        stand_ins |= {"get_loader": lambda **_: loader, "nn": types.SimpleNamespace(DataParallel=lambda *_: model)}
        stand_ins |= {"models": types.SimpleNamespace(**{arguments.model_args.model: mock.MagicMock()})}
        with (
            mock.patch.multiple(module, **stand_ins),
            mock.patch.object(module.Optimizer, "step", diary.count),
            mock.patch("torch.save", lambda _, path: Path(path).write_text(str(diary.step))),
        ):
            module.train(arguments)
        kept = sorted(int(file.read_text()) for file in Path(folder).glob("iter_*"))
        return diary.result(int(Path(folder, "best.pth.tar").read_text()), kept)


def module_network(original, diary):
    with checkout(*original), tempfile.TemporaryDirectory() as folder:
        module = importlib.import_module("scripts.train_model")
        flags = ["--model_type=PG", f"--num_iterations={STEPS}", f"--checkpoint_every={INTERVAL}", "--batch_size=2"]
        arguments = module.parser.parse_args([*flags, f"--checkpoint_path={folder}/saved", "--record_loss_every=1000"])
        generator = mock.MagicMock(
            **{"parameters.return_value": [diary.weight]}, side_effect=lambda *_: 1 * diary.weight
        )
        is_ref = original[0] == "iep-ref"
        batch = clevr._collate(batches.draw(batches.expressions if is_ref else batches.questions)[0])
        training, validation = mock.MagicMock(**{"__iter__.return_value": [batch] * STEPS}), mock.MagicMock()
        stand_ins = {"get_program_generator": lambda _: (generator, {}), "get_state": lambda _: diary.step}
        stand_ins["check_accuracy"] = lambda *given: diary.evaluate() if validation in given else 0.0
        with (
            mock.patch.multiple(module, **stand_ins),
            mock.patch.object(module.utils, "load_vocab", lambda _: {}),
            mock.patch.object(torch.optim.Adam, "step", diary.count),
            mock.patch("torch.save") as save,
        ):
            module.train_loop(arguments, *((training, 0, validation, 0) if is_ref else (training, validation)))
        return diary.result(save.call_args.args[0]["model_t"])


def audio_caption(diary):
    """Its loop needs Ignite, which calls these functions at the end of each epoch."""
    with checkout("AudioCaption", "0d383c5"), mock.patch("torch.save", functools.partial(diary.note, "saved")):
        from utils import train_util

        has_improved = train_util.criterion_improver("score")
        for _ in SCORES:
            diary.step += INTERVAL
            engine = types.SimpleNamespace(state=types.SimpleNamespace(metrics={"score": diary.evaluate()}))
            train_util.save_model_on_improved(engine, has_improved, "score", {}, "")
    return diary.result(diary.notes["saved"][-1])


def csg_fork(diary):
    """Importing its script would start it, so `train_model` is taken out of it."""
    with checkout("3DCSGNet-fork", "11cf0ce") as root:
        from src.Utils.learn_utils import LearningRate

        network = mock.MagicMock(**{"parameters.return_value": [diary.weight]})
        network.forward2.return_value = [torch.zeros(1, 2)]
        network.state_dict = lambda: diary.step
        network.eval = lambda: diary.note("evaluated")

        def loss(*_, **__):
            return 1 * diary.weight if torch.is_grad_enabled() else torch.tensor(at(LOSSES, diary.step))

        def canvas(*_, **__):
            """Fill as many voxels of two solid shapes as give the scripted IoU."""
            return np.tile(np.arange(1000).reshape(10, 10, 10) < 1001 * at(SCORES, diary.step), (2, 1, 1, 1)), 0, 0

        config = types.SimpleNamespace(weight_decay=0, lr=1e-3, patience=8, num_traj=1, batch_size=2, if_schedule=True)
        names = {"np": np, "torch": torch, "optim": torch.optim, "Variable": torch.autograd.Variable}
        names |= {"config": config, "LearningRate": LearningRate, "losses_joint": loss, "max_len": 1}
        names |= {"prepare_input_op": lambda *_: np.zeros(1), "unique_draws": [], "primitives": {}}
        names["ParseModelOutput"] = lambda *_, **__: types.SimpleNamespace(get_final_canvas=canvas)
        batch = [(np.zeros(1, int), np.ones((10, 10, 10)))] * 2
        with (
            mock.patch.object(torch.optim.Adam, "step", diary.count),
            mock.patch.object(LearningRate, "red_lr_by_fact", functools.partial(diary.note, "lowered")),
        ):
            _functions(root / "ws.py", names)["train_model"](network, [batch] * INTERVAL, [batch])
    return diary.result(network.load_state_dict.call_args.args[0])


def bayes_trex():
    """Return which proposals its Metropolis chain accepts."""
    with checkout("Bayes-TrEx", "682228d") as root, tempfile.TemporaryDirectory() as folder:
        visited, proposals, draws = [], iter(range(1, len(script.CHANCES))), iter(script.DRAWS)
        names = {name: importlib.import_module(name) for name in ("math", "os", "csv")}
        names |= {"tqdm": iter, "save_directory": None, "open": mock.mock_open()}
        names["random"] = types.SimpleNamespace(uniform=lambda *_: next(draws))
        names["peturb_latent"] = lambda old: visited.append(old[1]) or (None, next(proposals))
        names["run_model"] = types.SimpleNamespace(run_single_example=lambda *x: [np.float64(script.CHANCES[x[2]])])
        sample = _functions(root / "CLEVR/clevr-iep/scripts/analyze_level_sets.py", names)["metropolis_hastings"]
        sample((None, 0), len(script.DRAWS), 0.05, None, None, 0, output_csv=f"{folder}/unused.csv")
    return {"states": visited}


def _functions(file, names):
    """Define a script's functions among these names, without running the rest of it."""
    tree = ast.parse(file.read_text("utf-8"))
    tree.body = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    defined = {}
    exec(compile(tree, file.name, "exec"), defined)
    defined |= names
    return defined


LOOPS = {
    "vietocr_current": functools.partial(vietocr, ocr.CURRENT),
    "vietocr_by_steps": functools.partial(vietocr, ocr.BY_STEPS),
    "vietocr_by_epochs": functools.partial(vietocr, ocr.BY_EPOCHS),
    "chexpert": functools.partial(classifier, classify.MOCO_CXR),
    "raters": functools.partial(classifier, ("hypetrain_deep", "1c04f1f")),
    "clevr_iep": functools.partial(module_network, ("clevr-iep", "540b417")),
    "iep_ref": functools.partial(module_network, ("iep-ref", "6fb7d66")),
    "audio_caption": audio_caption,
    "csg_fork": csg_fork,
}

if __name__ == "__main__":
    checkouts.CLONES = Path(sys.argv[1])
    recorded = {name: loop(Diary()) for name, loop in LOOPS.items()} | {"bayes_trex": bayes_trex()}
    FILE.write_text("{\n" + ",\n".join(f'"{name}": {json.dumps(x)}' for name, x in recorded.items()) + "\n}\n")
