"""The scores against pycocoevalcap, and the device's reward against the host's."""

import functools
import json
import subprocess
import urllib.request

import jax
import jiwer
import numpy as np
import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider as TheirCider
from pycocoevalcap.rouge.rouge import Rouge

from jtrain.data.vocabulary import UNKNOWN, Vocabulary
from jtrain.errors import InputError
from jtrain.recipes.caption import metrics, spice
from jtrain.recipes.caption.data.captions import tokenize
from jtrain.recipes.caption.data.source import pad_ids
from jtrain.recipes.caption.rewards import NgramTrie, Reward, cider_on_device


def sentence(rng, words, shortest=1, longest=9):
    return rng.integers(4, 4 + words, rng.integers(shortest, longest + 1)).tolist()


def corpus(rng, clips, words):
    return [[sentence(rng, words) for _ in range(rng.integers(1, 5))] for _ in range(clips)]


def test_scores_of_real_captions(real_data):
    given = json.loads((real_data / "audio_caption" / "caption_scores.json").read_text())
    candidates = [tokenize(clip["candidate"], "en") for clip in given["clips"]]
    references = [[tokenize(text, "en") for text in clip["references"]] for clip in given["clips"]]
    ours, cider = metrics.score_captions(candidates, references), metrics.Cider(references)
    expected = {f"bleu_{n}": x for n, x in enumerate(given["corpus"].pop("bleu"), 1)} | given["corpus"]
    assert {name: ours[name] for name in expected} == pytest.approx(expected, abs=1e-6)
    for clip, *pair in zip(given["clips"], candidates, references, strict=True):
        actual = [cider.score(*pair), metrics.rouge_l(*pair), *metrics.bleu([pair])]
        assert actual == pytest.approx([clip["cider"], clip["rouge_l"], *clip["bleu"]], abs=1e-6)


@pytest.mark.parametrize("words", [2, 5, 30])
def test_scores_of_random_captions(words):
    rng = np.random.default_rng(words)
    references, candidates = corpus(rng, 40, words), [sentence(rng, words + 1, 0) for _ in range(40)]

    def spell(sentences):
        return [" ".join(map(str, ids)) for ids in sentences]

    theirs = dict(enumerate(map(spell, references))), {row: [x] for row, x in enumerate(spell(candidates))}
    expected = [
        TheirCider().compute_score(*theirs)[0],
        *Bleu().compute_score(*theirs)[0],
        Rouge().compute_score(*theirs)[0],
    ]
    assert list(metrics.score_captions(candidates, references).values())[:6] == pytest.approx(expected, abs=1e-9)
    firsts = [texts[:1] for texts in references]
    wer = jiwer.wer(spell(texts[0] for texts in references), spell(candidates))
    assert metrics.score_captions(candidates, firsts)["wer"] == pytest.approx(wer)


@pytest.mark.parametrize(("clips", "words"), [(2, 3), (3, 2), (40, 4), (300, 50), (50, 100_000)])
def test_the_devices_cider_is_the_hosts(clips, words):
    rng = np.random.default_rng(clips)
    training = corpus(rng, clips, words)
    references = [training[row] for row in rng.integers(clips, size=200)]
    # Pieces of references, repeats, unseen words, reserved ids, and nothing at all.
    candidates = [
        (texts[0][rng.integers(3) :] * rng.integers(3) + [*rng.integers(words + 6, size=rng.integers(3))])[:12]
        for texts in references
    ]
    lengths, tokens = np.array([*map(len, candidates)]), pad_ids(candidates, 200, 12)
    tokens = np.where(np.arange(12) < lengths[:, None], tokens, 4)
    score = jax.jit(functools.partial(cider_on_device, NgramTrie.of(training)))
    expected = [*map(metrics.Cider(training).score, candidates, references)]
    assert max(expected) > 0
    np.testing.assert_allclose(
        score(tokens, lengths, np.stack([pad_ids(x, 4, 9) for x in references])), expected, atol=2e-5
    )


def two_clips():
    return [[("a", "dog", "barks"), ("a", "rare", "dog")], [("a", "cat")]]


def rewards_of(name):
    """Score `a dog`, `<unk>` and a padded row against the first clip."""
    reward = Reward(name, two_clips(), Vocabulary(["a", "dog", "cat", "barks"]))
    references = pad_ids([*map(reward.vocabulary.encode, two_clips()[0])], 3, 4)
    tokens, lengths = np.array([[4, 5], [UNKNOWN, 5], [4, 4]]), np.array([2, 1, 2])
    return np.asarray(jax.jit(reward)(tokens, lengths, np.stack([references] * 3), np.array([True, True, False])))


def test_the_unknown_word_matches_no_word_that_the_model_lacks():
    assert (rewards_of("cider")[:2] > 0).tolist() == [True, False]


def count_letters(candidates, references):
    return [
        100 * len(candidate) + len("|".join(texts)) for candidate, texts in zip(candidates, references, strict=True)
    ]


def test_a_python_scorer_gets_the_real_rows_as_text():
    assert rewards_of("tests.recipes.caption.test_metrics:count_letters").tolist() == [522, 522, 0]


@pytest.mark.parametrize(
    ("name", "cause"), [("no.such:f", "cannot be imported"), ("builtins:len", "a number for each")]
)
def test_a_wrong_scorer_is_refused_before_training(name, cause):
    with pytest.raises(InputError, match=cause):
        Reward(name, two_clips(), Vocabulary([]))


@pytest.fixture
def jars(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise AssertionError("Nothing may be downloaded.")

    monkeypatch.setattr(urllib.request, "urlretrieve", refuse)
    from pycocoevalcap.spice import get_stanford_models

    monkeypatch.setattr(get_stanford_models, "urlretrieve", refuse)
    monkeypatch.setattr(get_stanford_models, "SPICEDIR", str(tmp_path))
    monkeypatch.setattr(spice, "_jar_folder", lambda: tmp_path / "lib")
    (tmp_path / "lib").mkdir()
    return tmp_path / "lib"


def test_spider_names_what_is_missing(jars, monkeypatch):
    monkeypatch.setenv("PATH", "")
    (jars / "stanford-corenlp-3.6.0.jar").touch()
    with pytest.raises(InputError, match=r"Java 8 to 13.*\n  stanford-corenlp-3.6.0-models.jar"):
        rewards_of("spider")


def test_spider_is_the_mean_of_cider_and_what_java_answers(jars, monkeypatch):
    def java(command, cwd):
        with open(command[4]) as question, open(command[command.index("-out") + 1], "w") as answer:
            rows = json.load(question)[::-1]
            json.dump([row | {"scores": {"All": {"f": len(row["test"].split()) / 10}}} for row in rows], answer)

    for name in ("stanford-corenlp-3.6.0.jar", "stanford-corenlp-3.6.0-models.jar"):
        (jars / name).touch()
    monkeypatch.setattr(spice.shutil, "which", lambda name: name)
    monkeypatch.setattr(subprocess, "check_call", java)
    np.testing.assert_allclose(
        rewards_of("spider")[:2], (rewards_of("cider")[:2] + np.array([0.2, 0.1])) / 2, rtol=1e-6
    )
