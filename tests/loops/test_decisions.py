"""When jtrain evaluates, lowers the rate, keeps checkpoints and stops, against each original on the same scores.

`python -m tests.loops.originals.decisions` records the originals' side, and docs/reproduction.md lists the differences.
"""

import itertools
import json
import types
from pathlib import Path
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jtrain
from jtrain.recipes.clevr.probe import samplers
from jtrain.recipes.clevr.probe.search import Goal
from jtrain.schema.keys import flatten
from tests.loops import script
from tests.loops.script import INTERVAL, LOSSES, SCORES, STEPS, at
from tests.support import rows, saved_steps, toy
from tests.toy import Toy

ORIGINALS = json.loads((Path(__file__).with_name("cases") / "decisions.json").read_text())
EVERY_INTERVAL = list(range(INTERVAL, STEPS + 1, INTERVAL))
HIGHER_IS_BETTER = "auroc", "auprc_dense", "accuracy", "iou", "cider"

# Each original's config, and what jtrain does otherwise on purpose.
CASES = {
    "vietocr_current": ("ocr_vietocr_seq2seq", {}),
    "vietocr_by_steps": ("ocr_vietocr", {}),
    "vietocr_by_epochs": ("ocr_vietocr", {"evaluated": EVERY_INTERVAL, "best": 36}),
    "chexpert": ("chexpert", {"evaluated": EVERY_INTERVAL, "kept": [*ORIGINALS["chexpert"]["kept"], STEPS]}),
    "raters": ("raters_full", {"evaluated": EVERY_INTERVAL, "kept": sorted([*ORIGINALS["raters"]["kept"], 28])}),
    "clevr_iep": ("clevr_generator_full", {}),
    "iep_ref": ("clevr_ref_full", {"best": 36}),
    "audio_caption": ("caption_clotho", {}),
    "csg_fork": ("csg_net", {}),
}


class Scripted(Toy):
    metrics: ClassVar = dict.fromkeys(HIGHER_IS_BETTER, "max") | {"cer": "min"}

    def score(self, source, outputs):
        step = int(outputs[0]["step"])
        return dict.fromkeys(HIGHER_IS_BETTER, at(SCORES, step)) | {
            "cer": 1 - at(SCORES, step),
            "loss": at(LOSSES, step),
        }


class ScriptedRounds(Scripted):
    def rounds(self):
        return jtrain.Rounds(STEPS, reset_optimizer=True, stop_early=True)


def train_with_the_rules_of(name, folder, recipe=Scripted, steps=STEPS):
    sections = "checkpoint.keep", "checkpoint.metric", "plateau.", "early_stopping."
    keys = {key: value for key, value in flatten(jtrain.get_config(name)).items() if key.startswith(sections)}
    keys |= {"recipe": f"{__name__}:{recipe.__name__}", "steps": steps, "eval_every": INTERVAL, "log_every": 1}
    return jtrain.train(toy(**keys), folder)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in ("chexpert", "csg_fork") else pytest.mark.slow) for x in CASES]
)
def test_the_same_scores_lead_to_the_same_decisions(name, tmp_path):
    config, differences = CASES[name]
    assert all(ORIGINALS[name][what] != ours for what, ours in differences.items())
    expected = ORIGINALS[name] | differences
    run = train_with_the_rules_of(config, tmp_path)
    updates = rows(tmp_path, "train")
    assert expected == {
        "evaluated": [row["step"] for row in rows(tmp_path, "valid")],
        "lowered": [x["step"] for x, y in itertools.pairwise(updates) if y["learning_rate"] < x["learning_rate"]],
        "best": run.step,
        "kept": expected["kept"] and saved_steps(tmp_path),  # The others keep only the best.
        "last": updates[-1]["step"],
    }


def test_a_round_of_self_training_ends_where_the_forks_does_and_a_resume_begins_the_next(tmp_path):
    assert jtrain.get_config("csg_self_train").eval_every == "1 epoch"
    end = ORIGINALS["csg_fork"]["last"]

    def rounds_begun(steps):
        train_with_the_rules_of("csg_self_train", tmp_path, ScriptedRounds, steps)
        return set(jtrain.load(tmp_path, checkpoint="latest").weights()["own/refreshed"].tolist())

    assert rounds_begun(end) == {1}
    assert rounds_begun(end + 1) == {2}
    assert rounds_begun(STEPS) == {2}
    assert int(jtrain.load(tmp_path, checkpoint="latest").state.updates) == STEPS - end


def test_a_metropolis_chain_accepts_the_proposals_that_bayes_trex_accepts(monkeypatch):
    """A scene is its number in the script."""
    goal, chances = Goal((0,), 1.0, 0.05), jnp.array(script.CHANCES)
    prior = types.SimpleNamespace(is_valid=lambda scene: scene >= 0)
    problem = samplers.Problem(prior, lambda scenes, _: (goal.log_likelihood(chances[scenes, None]), ()))
    current, states = samplers._evaluated(problem, jnp.array([0])), []
    for number, draw in enumerate(script.DRAWS, 1):
        states.append(int(current.state[0]))
        prior.propose = lambda *_, number=number: jnp.int32(number)
        monkeypatch.setattr(jax.random, "uniform", lambda _, shape, draw=draw: np.full(shape, draw))
        current = samplers.step(problem, "metropolis", current, jax.random.key(0))
    assert states == ORIGINALS["bayes_trex"]["states"]
