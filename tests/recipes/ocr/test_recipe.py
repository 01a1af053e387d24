import base64
import itertools
import re
import shutil
import weakref

import jax
import jiwer
import lmdb
import numpy as np
import pytest
from PIL import Image

import jtrain
from jtrain.commands.pack import pack
from jtrain.nn.decoding import ctc
from jtrain.recipes.ocr.evaluate import score_lines
from jtrain.recipes.ocr.figures import draw_results, find_confusions
from jtrain.recipes.ocr.losses import decoder_inputs
from jtrain.recipes.ocr.recipe import OcrRecipe
from jtrain.reporting.report import render_galleries
from jtrain.storage.weights import as_variables, by_path
from jtrain.training.job import Job
from jtrain.training.steps import train_step
from tests.support import LABELS, TINY_OCR, assert_close, draw_line, recipe_for, rows, write_lines

DECODINGS = [{}, {"decode.method": "attention"}, {"decode.beam": 3}, {"decode.method": "joint", "decode.beam": 3}]


def test_error_rates_equal_jiwers():
    rng = np.random.default_rng(0)

    def text():
        return " ".join("".join(rng.choice(list("abệ"), rng.integers(1, 3))) for _ in range(rng.integers(1, 5)))

    labels, predictions = [text() for _ in range(50)], [text() for _ in range(49)] + [""]
    scores = score_lines(labels, predictions)
    assert scores["cer"] == pytest.approx(jiwer.cer(labels, predictions))
    assert scores["wer"] == pytest.approx(jiwer.wer(labels, predictions))


@pytest.mark.parametrize(
    ("label", "prediction", "per_char"),
    [("abcd", "abcd", 1), ("abcd", "abcdxx", 1), ("abcd", "acd", 0.25), ("", "", 1), ("", "a", 0)],
)
def test_per_char_is_vietocrs(label, prediction, per_char):
    scores = score_lines([label], [prediction])
    assert (scores["per_char"], scores["exact"]) == (per_char, label == prediction)


@pytest.mark.parametrize("decoding", DECODINGS)
def test_each_decoder_reads_what_was_learnt_whatever_its_batch_holds(ocr_run, decoding):
    run = jtrain.load(ocr_run[0], checkpoint="latest", overrides=decoding)
    lines = [draw_line(text) for text in [*LABELS, "unseen 345", "a far longer line than any other"]]
    together = run.predict(lines)
    assert [(row["text"], row["truncated"]) for row in together[:8]] == [(label, False) for label in LABELS]
    for line, expected in list(zip(lines, together, strict=True))[:9]:
        (alone,) = run.predict(line)
        assert alone["text"] == expected["text"]
        assert alone["confidence"] == pytest.approx(expected["confidence"], abs=1e-5)
        assert len(alone["confidences"]) == len(alone["text"])
        assert np.mean(alone["confidences"]) == pytest.approx(alone["confidence"], abs=1e-4)


@pytest.mark.parametrize("decoding", DECODINGS[:2])
def test_a_result_that_hits_the_limit_is_flagged(ocr_run, decoding):
    run = jtrain.load(ocr_run[0], checkpoint="latest", overrides=decoding | {"decode.max_length": 3})
    results = run.predict([draw_line("Việt 12"), np.asarray(draw_line("21"))])
    assert [(row["text"], row["truncated"]) for row in results] == [("Việ", True), ("21", False)]


def test_lines_up_to_the_limit_are_read_to_their_end_and_wider_ones_refused(ocr_run):
    wide = Image.new("L", (4096, 32), 255)
    starts = range(4096 - 46, 0, -46)
    for start in starts:
        wide.paste(draw_line("cab"), (start, 0))
    other_end = wide.copy()
    other_end.paste(draw_line("21"), (starts[0], 0))
    read, other, refused = jtrain.load(ocr_run[0]).predict([wide, other_end, Image.new("L", (4097, 32))])
    assert len(read["text"]) >= len(starts) // 2 and not read["truncated"]
    assert read["confidences"][-3:] != other["confidences"][-3:]
    assert "4,097 px wide" in refused["error"]


def test_scores_do_not_depend_on_batching_and_unknown_characters_are_errors(ocr_run, tmp_path):
    file = write_lines(tmp_path)
    file.write_text(file.read_text("utf-8").replace("cab", "caΩ"), "utf-8")
    small, large = (
        jtrain.load(ocr_run[0], checkpoint="latest", overrides={"data.valid": file, "batch_size": size}).evaluate()
        for size in (3, 8)
    )
    assert small == pytest.approx(large, rel=1e-4)
    assert list(large) == ["loss", "cer", "wer", "exact", "per_char", "count", "overlap"]
    assert (large["count"], large["exact"], large["cer"]) == (8, 7 / 8, 1 / len("".join(LABELS)))


def test_padding_and_an_unfit_line_leave_the_training_loss_alone(ocr_run):
    job = Job(jtrain.get_config("ocr", TINY_OCR | {"data.train": ocr_run[1], "data.valid_share": 0}))
    variables, batch = job.first_state().variables, job.data.reader()(0)
    batch["width"][0] = 8
    batch["targets"][0] = [4, 5, 6, 2, 0, 0, 0, 0]
    padded = {name: np.concatenate([x, x[:2]]) for name, x in batch.items()} | {"mask": np.arange(10) < 8}
    padded["image"] = np.pad(padded["image"], ((0, 0), (0, 0), (0, 19), (0, 0)), constant_values=77)
    padded["targets"] = np.pad(padded["targets"], ((0, 0), (0, 4)))
    loss = jax.jit(lambda batch: job.recipe.loss(variables, batch, jtrain.Step(True, jax.random.key(0))))
    bare = loss(batch)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6), loss(padded), bare)
    terms = bare[0]
    assert terms["ctc_loss"].count == terms["attention_loss"].count - 4
    assert terms["ctc_loss"].total / terms["ctc_loss"].count < 50


def test_accumulation_matches_one_batch_despite_unequal_token_counts(ocr_run, monkeypatch):
    # BatchNorm sees one micro-batch at a time by design, so it is held at its running statistics.
    monkeypatch.setattr(jtrain.Step, "__init__", lambda self, **keys: vars(self).update(keys, training=False))
    results = []
    for batch_size, accumulate in ((8, 1), (2, 4)):
        keys = {"data.train": ocr_run[1], "data.valid_share": 0, "optimizer.name": "sgd", "optimizer.learning_rate": 10}
        job = Job(
            jtrain.get_config("ocr", TINY_OCR | keys | {"batch_size": batch_size, "optimizer.accumulate": accumulate})
        )
        results.append(by_path(jax.jit(train_step)(job.first_state(), job.data.reader()(0))[0].params))
    assert_close(*results)


def test_the_report_stands_alone_and_labels_stay_text(ocr_run):
    page = (ocr_run[0] / "report.html").read_text("utf-8")
    assert "&lt;b&gt;&amp;" in page and "<b>&" not in page and "Việt 12" in page
    addresses = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert all(address.startswith("data:") for address in addresses)
    pictures = [base64.b64decode(address.partition(",")[2]) for address in addresses]
    assert sum(picture.startswith(b"\x89PNG") for picture in pictures) >= len(LABELS)
    assert sum(b"<svg" in picture for picture in pictures) >= 5


def test_a_warm_start_keeps_each_characters_rows_under_another_vocabulary(ocr_run, tmp_path):
    characters = "Ω" + "".join(sorted(set("".join(LABELS)), reverse=True))
    keys = {"data.train": ocr_run[1], "data.valid": ocr_run[1], "data.vocabulary": characters, "eval_examples": 5}
    run = jtrain.train(jtrain.get_config("ocr", TINY_OCR | keys | {"init_from": ocr_run[0], "steps": 0}), tmp_path)
    assert [(row["step"], row["exact"], row["count"]) for row in rows(tmp_path)] == [(0, 1, 5)]
    assert run.evaluate()["count"] == 8
    assert jtrain.load(tmp_path, overrides=DECODINGS[1]).predict(draw_line("Việt 12"))[0]["text"] == "Việt 12"


def test_training_never_reads_the_test_data(ocr_run, tmp_path):
    keys = {"data.train": ocr_run[1], "data.test": tmp_path / "missing.txt", "steps": 0}
    run = jtrain.train(jtrain.get_config("ocr", TINY_OCR | keys), tmp_path / "run")
    with pytest.raises(jtrain.InputError, match=r"missing\.txt"):
        run.evaluate(split="test")


@pytest.mark.parametrize("form", ["annotations", "pairs", "lmdb", "pack"])
def test_the_test_split_is_scored_in_every_format(ocr_run, tmp_path, form, messages):
    path = write_lines(tmp_path, ["cab", "tea", "bee"])
    path.write_text(path.read_text().replace("bee", "bea"))
    labelled = [row.split("\t") for row in path.read_text().splitlines()]
    if form == "pairs":
        for name, label in labelled:
            (tmp_path / name).with_suffix(".gt.txt").write_text(label)
        path = tmp_path / "img"
    elif form == "lmdb":
        with lmdb.open(str(path := tmp_path / "lmdb")) as environment, environment.begin(write=True) as transaction:
            for index, (name, label) in enumerate(labelled):
                transaction.put(b"image-%09d" % index, (tmp_path / name).read_bytes())
                transaction.put(b"label-%09d" % index, label.encode())
    elif form == "pack":
        pack(jtrain.get_config("ocr", {"data.train": ocr_run[1], "data.test": path}), tmp_path / "pack")
        path = f"tfds:{tmp_path}/pack:test"
    scores = jtrain.load(ocr_run[0], checkpoint="latest", overrides={"data.test": path}).evaluate(split="test")
    assert (scores["count"], scores["exact"], scores["cer"]) == (3, 2 / 3, 1 / 9)
    assert "3 of the 3 lines of the test split overlap with the training data" in messages.text


def test_data_may_move_but_not_change_under_a_run(ocr_run, tmp_path, messages):
    folder, file = shutil.copytree(ocr_run[0], tmp_path / "run"), write_lines(tmp_path / "moved")
    config = jtrain.get_config(jtrain.load(folder).config, {"data.train": file, "data.valid": file})
    jtrain.train(config, folder)
    assert "Nothing is left to train" in messages.text
    draw_line("bac").save(tmp_path / "moved/img/lines2.png")
    with pytest.raises(jtrain.InputError, match=r"(?s)data of the run .* has changed.*train: was 8 lines.*lines.txt"):
        jtrain.train(config, folder)
    jtrain.load(folder).evaluate()
    assert "valid data has changed since training" in messages.text


@pytest.mark.parametrize(
    ("config", "keys", "message"),
    [
        ("ocr", {"data.vocabulary": "aba"}, "'a' .* more than once"),
        ("ocr", {"data.height": 30}, "multiple of 8"),
        ("ocr", {"model.heads": 3}, "multiple of model.heads"),
        ("ocr", {"model.depths": [1]}, "one entry for each stage"),
        ("ocr", {"data.buckets": 9}, "from 1 to 8"),
        ("ocr_vietocr", {"decode.method": "joint"}, "no trained CTC head"),
        ("ocr_vietocr", {"model.guided": True}, "needs the compact model"),
        ("ocr", {"model.head": "seq2seq"}, "need model.architecture=vietocr"),
        ("ocr_vietocr", {"model.backbone": "resnet", "data.height": 16}, "32 or more"),
    ],
)
def test_mistakes_in_the_config_are_named(config, keys, message):
    with pytest.raises(jtrain.InputError, match=message):
        Job(jtrain.get_config(config, keys))


@pytest.mark.slow
def test_the_guided_decoder_learns_and_joint_decoding_scores_by_both(ocr_run, tmp_path):
    keys = {"data.train": ocr_run[1], "data.valid": ocr_run[1], "steps": 200, "optimizer.learning_rate": 1e-2}
    config = jtrain.get_config("ocr_handwriting", TINY_OCR | keys | {"augment.distort": 0, "decode.ctc_weight": 0.3})
    run = jtrain.train(config, tmp_path)
    assert run.evaluate()["exact"] == 1

    # Decoding keeps its own CTC state and cache; training has neither. Both must give each token the same score.
    recipe, variables = OcrRecipe(config), as_variables(run.weights())
    batch = Job(config).data.reader()(0)
    batch["image"] = np.roll(batch["image"], 3, axis=1)  # So that the model is less than sure.
    decoded = jax.jit(recipe.infer)(variables, batch)

    def teacher_forced(model, tokens):
        frames = model.encoder(batch["image"], batch["width"], training=False)
        emissions = ctc.Emissions.of(frames.ctc_logits, frames.mask, 0)
        prefixes = ctc.align(frames.ctc_logits, frames.mask[:, None], tokens, 0, 2).prefixes
        previous = np.pad(tokens[:, :-1], ((0, 0), (1, 0)), constant_values=1)
        logits = model.teacher_force(frames, previous, emissions.expected_next_frames(prefixes), training=False)
        return jax.nn.softmax(0.7 * jax.nn.log_softmax(logits) + 0.3 * emissions.next_token_scores(prefixes, 2))

    tokens = np.asarray(decoded["tokens"])
    expected = jax.jit(lambda: recipe.model.apply(variables, tokens, method=teacher_forced))()
    chosen = (tokens > 3).nonzero()
    np.testing.assert_allclose(decoded["probabilities"][chosen], expected[(*chosen, tokens[chosen])], atol=1e-3)
    assert decoded["probabilities"][chosen].min() < 0.9


def test_input_noise_masks_characters_only_and_only_in_training():
    noise = jtrain.get_config("ocr_vietocr_seq2seq").loss.input_noise
    targets = np.tile([7, 8, 9, 10, 2, 0], (5000, 1))
    clean, noisy = (np.asarray(decoder_inputs(targets, jtrain.Step(on, jax.random.key(0)), noise)) for on in (0, 1))
    assert (clean == [1, 7, 8, 9, 10, 1]).all() and (noisy[noisy != clean] == 3).all()
    assert (noisy != clean).mean(0) == pytest.approx([0, 0.05, 0.05, 0.05, 0.05, 0], abs=0.01)


def test_confusions_are_the_edits_commonest_first():
    found = find_confusions({0: ("cat", "cot"), 1: ("a b", "ob"), 2: ("x", "xy"), 3: ("ok", "ok"), 4: ("ha", "ho")})
    assert list(found.items()) == [(("a", "o"), [0, 1, 4]), ((" ", ""), [1]), (("", "y"), [2])]


def test_the_report_names_confusions_and_only_confident_disagreements_as_wrong_labels(ocr_run):
    source = recipe_for(ocr_run[1]).training_data()

    def output(text, probabilities):
        tokens = np.array(source.tokenizer.encode(text))
        return {"tokens": tokens, "probabilities": np.array(probabilities), "lengths": len(text), "truncated": False}

    outputs = {2: output("cib", [1, 0.7, 1]), 4: output("bee", [1.0] * 3), 7: output("tei", [1.0] * 3)}
    galleries = {
        gallery.title: [picture.captions for picture in gallery.pictures] for gallery in draw_results(source, outputs)
    }
    assert [(row["Label has"], row["Read as"], row["Times"]) for row in galleries["Commonest confusions"]] == [
        ("a", "i", "2")
    ]
    assert [row["Image"] for row in galleries["Labels to check, since the model is sure of another text"]] == [
        "lines7.png"
    ]
    page = render_galleries("", draw_results(source, {1: output("<>&a", [1.0] * 4), 2: outputs[2]})).decode()
    for marked in (
        "&lt;<mark>b</mark>&gt;&amp;<",
        "&lt;&gt;&amp;<mark>a</mark>",
        "c<mark>a</mark>b",
        "c<mark>i</mark>b",
    ):
        assert marked in page


def test_prediction_streams(ocr_run):
    alive, most = weakref.WeakValueDictionary(), 0

    def endless():
        nonlocal most
        for number in itertools.count():
            alive[number] = line = draw_line("cab")
            most = max(most, len(alive))
            yield line

    rows = itertools.islice(jtrain.load(ocr_run[0], checkpoint="latest").stream(endless()), 1100)
    assert [(row["input"], row["text"]) for row in rows] == [(number, "cab") for number in range(1100)]
    assert most <= 3


def test_weights_from_before_the_mask_id_get_a_row_that_is_never_chosen():
    config = jtrain.get_config("ocr_vietocr", {"data.vocabulary": "ab", "data.without_mask_id": True})
    rows = np.arange(1.0, 6)
    old = {
        "transformer.embed_tgt.weight": rows[:, None],
        "transformer.fc.weight": rows[:, None],
        "transformer.fc.bias": rows,
    }
    weights = OcrRecipe(config).import_weights(old)
    assert (
        weights["params/embed/embedding"][:, 0].tolist()
        == weights["params/output/kernel"][0].tolist()
        == [1, 2, 3, 0, 4, 5]
    )
    assert jax.nn.softmax(weights["params/output/bias"]) == pytest.approx(np.insert(jax.nn.softmax(rows), 3, 0))
