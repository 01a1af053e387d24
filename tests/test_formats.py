"""Folders written in each released format version. They must open in every later jtrain: never write them again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image, ImageOps

import jtrain
from tests.support import assert_same_bits, compilations, latest_weights, rows, saved_steps


@pytest.fixture(params=["format_1", "format_2", "format_3"])
def stored(request):
    return Path(__file__).with_name(request.param)


@pytest.fixture(autouse=True)
def in_a_copy(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "copy"))


@pytest.mark.parametrize("folder", ["run", "export"])
def test_it_still_predicts_the_same(folder):
    expected = [json.loads(line) for line in Path("predictions.jsonl").read_text("utf-8").splitlines()]
    actual = jtrain.load(folder).predict("img")
    assert [row["text"] for row in actual] == [row["text"] for row in expected] == ["Việt", "12", "ab"]
    assert [row["confidence"] for row in actual] == pytest.approx([row["confidence"] for row in expected], abs=1e-4)


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


@pytest.mark.parametrize("stored", ["format_1", *slow("format_2", "format_3")], indirect=True)
def test_the_run_still_resumes_on_its_pack_with_its_optimiser_state(stored):
    saved = jtrain.load("run")
    assert saved.evaluate()["exact"] == 1
    keys = {"data.train": "tfds:pack:train", "data.valid": "tfds:pack:valid", "steps": saved.step + 5}
    jtrain.train(jtrain.get_config(saved.config, keys), "run")
    assert saved_steps(Path("run"))[-1] == saved.step + 5
    assert rows(Path("run"))[:-2] == rows(stored / "run")
    # What the same five steps gave when the run was written. A fresh optimiser would move the weights elsewhere.
    resumed = jtrain.load("run", checkpoint="latest").weights()["params/output/bias"]
    np.testing.assert_allclose(resumed, json.loads(Path("resumed_bias.json").read_text()), atol=1e-4)


def replace(file, old, new):
    text = Path(file).read_text("utf-8")
    assert old in text
    Path(file).write_text(text.replace(old, new, 1), "utf-8")


def mirror_image(file):
    ImageOps.mirror(Image.open(file)).save(file)


def mirror_shapes(file):
    np.savez(file, voxels=np.load(file)["voxels"][:, ::-1])


# For each case, a small change to its data that leaves the number of examples as it was.
CHANGES = {
    "caption": lambda: replace("data/captions.csv", "a low hum", "a hum low"),
    "classify": lambda: mirror_image("data/0.png"),
    "clevr_generator": lambda: replace("data/questions.json", "a red thing", "a blue thing"),
    "clevr_joint": lambda: replace("data/questions.json", '"answer": "yes"', '"answer": "no"'),
    "csg": lambda: replace("data/programs.txt", "sp(32,32,32,24)", "sp(32,32,32,20)"),
    "csg_self_train": lambda: mirror_shapes("data/shapes.npz"),
    "layout": lambda: replace("data/instances_tiny.json", "[5, 55, 40, 40]", "[5, 15, 40, 40]"),
    "mlp": lambda: replace("data/table.csv", ",tall\n", ",wide\n"),
    "ocr": lambda: mirror_image("data/1.png"),
}
CASES = list(CHANGES)
# classify and ocr hold their rows out by a checksum of each image file, which only these cases pin.
QUICK = ["classify", "mlp", "ocr"]
SOME_QUICK = [*QUICK, *slow(*(case for case in CASES if case not in QUICK))]


@pytest.fixture
def expected(case, in_a_copy, monkeypatch):
    """Enter a case's folder, and return what the release gave there."""
    monkeypatch.chdir(case)
    return json.loads(Path("expected.json").read_text("utf-8"))


def assert_holds(actual, expected, place=""):
    """Compare JSON values, allowing for rounding and for fields that have been added since."""
    if isinstance(expected, dict):
        assert expected.keys() <= actual.keys(), place
        for key, value in expected.items():
            assert_holds(actual[key], value, f"{place}/{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), place
        for index, value in enumerate(expected):
            assert_holds(actual[index], value, f"{place}/{index}")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=5e-4, abs=5e-4), place
    elif expected is None:
        assert actual is None or np.isnan(actual), place
    else:
        assert actual == expected, place


def evaluate(run):
    """Return the metrics and each example's row, with its path from the working directory."""
    file = Path("results.jsonl")
    file.write_text("")
    metrics = run.evaluate(file)
    return metrics, [json.loads(line) for line in file.read_text("utf-8").replace(f"{Path.cwd()}/", "").splitlines()]


def assert_evaluates_the_same(run, expected):
    metrics, results = evaluate(run)
    assert_holds(results, expected["results"])
    assert_holds(metrics, expected["metrics"])


def saved_config(folder):
    return json.loads(Path(folder, "config.json").read_text("utf-8"))["config"]


def resume(folder, steps):
    """Train for so many more steps."""
    step = saved_steps(Path(folder))[-1] + steps
    jtrain.train(jtrain.get_config(saved_config(folder), {"steps": step}), folder)
    assert saved_steps(Path(folder))[-1] == step


def assert_resumed_the_same(expected):
    assert_holds(rows(Path("run"), "valid")[-1], expected["resumed_row"])
    # A fresh optimiser, or other batches, would move these weights elsewhere.
    weights = latest_weights("run")
    for path, values in expected["resumed_weights"].items():
        np.testing.assert_allclose(weights[path].ravel()[: len(values)], values, atol=5e-5, err_msg=path)


def stored_names(folder):
    last = Path(folder, "checkpoints", str(saved_steps(Path(folder))[-1]))
    items = {item: json.loads((last / item / "_METADATA").read_text()) for item in ("weights", "training")}
    assets = json.loads(Path(folder, "config.json").read_text("utf-8"))["assets"]
    return {item: set(metadata["tree_metadata"]) for item, metadata in items.items()} | {"assets": set(assets)}


@pytest.mark.parametrize(
    ("stored", "folder"),
    [
        ("format_1", "run"),
        pytest.param("format_1", "export", marks=pytest.mark.slow),
        pytest.param("format_2", "run", marks=pytest.mark.slow),
        ("format_2", "export"),
        ("format_3", "run"),
        pytest.param("format_3", "export", marks=pytest.mark.slow),
    ],
    indirect=["stored"],
)
@pytest.mark.parametrize("case", CASES)
def test_each_recipe_still_predicts_the_same(folder, expected):
    predictions = jtrain.load(folder, overrides=expected["overrides"]).predict(expected["inputs"])
    assert_holds(predictions, expected["predictions"])


@pytest.mark.parametrize("case", CASES)
def test_a_run_still_evaluates_the_same_on_the_rows_that_it_held_out(expected):
    assert_evaluates_the_same(jtrain.load("run"), expected)


@pytest.mark.parametrize("case", SOME_QUICK)
def test_its_old_export_and_a_new_one_evaluate_on_those_rows_too(stored, expected):
    jtrain.load("run").export("new")
    # From format 3 on, an export has no paths. Given the training data, it holds out the same rows.
    data = saved_config("run")["data"]
    paths = {f"data.{key}": data[key] for key in ("train", "images") if key in data}
    old = jtrain.load("export", overrides=paths if stored.name == "format_3" else None)
    new = jtrain.load("new", overrides=paths)
    assert_same_bits(new.weights(), old.weights())
    assert_evaluates_the_same(old, expected)
    assert_evaluates_the_same(new, expected)


@pytest.mark.parametrize("case", SOME_QUICK)
def test_a_run_resumes_as_it_did_and_keeps_its_held_out_rows_from_then_on(stored, case, expected):
    resume("run", 2)
    assert rows(Path("run"))[:-2] == rows(stored / case / "run")
    assert_resumed_the_same(expected)

    # From here on the folder holds what this jtrain wrote.
    resume("run", 1)
    metrics, results = evaluate(jtrain.load("run", checkpoint="latest"))
    assert metrics["count"] == rows(Path("run"), "valid")[-1]["count"] == expected["metrics"]["count"]
    assert metrics["loss"] == pytest.approx(rows(Path("run"), "valid")[-1]["loss"], rel=1e-4)
    assert [*map(identity, results)] == [*map(identity, expected["results"])]
    # The mlp recipe writes no rows. The old weights, under the new record, show which examples are scored.
    if not expected["results"]:
        shutil.rmtree("run/checkpoints")
        shutil.copytree(stored / case / "run/checkpoints", "run/checkpoints")
        assert_evaluates_the_same(jtrain.load("run"), expected)


@pytest.mark.parametrize("stored", ["format_3"], indirect=True)
@pytest.mark.parametrize("case", slow("networks/convnext", "networks/ppocr", "networks/screened", "networks/vit"))
def test_a_run_whose_assets_describe_its_network_predicts_evaluates_and_resumes_the_same(expected):
    """The ConvNeXt's outputs for Blue tie up to rounding, so its case holds no decision or rank that rests on them."""
    run = jtrain.load("run")
    assert_holds(run.predict(expected["inputs"]), expected["predictions"])
    assert_evaluates_the_same(run, expected)
    resume("run", 2)
    assert_resumed_the_same(expected)


@pytest.mark.parametrize("stored", ["format_1"], indirect=True)
@pytest.mark.parametrize("case", ["ocr"])
def test_a_warm_start_on_the_same_data_is_not_validated_on_rows_that_its_weights_have_seen(expected):
    def held_out(folder, **keys):
        run = jtrain.train(jtrain.get_config(saved_config("run"), {"steps": 0, **keys}), folder)
        return [row["input"] for row in evaluate(run)[1]]

    shutil.copytree("data", "moved")
    moved = saved_config("run")["data"]["train"].replace("data/", "moved/")
    warm = [name.replace("moved/", "data/") for name in held_out("warm", **{"init_from": "run", "data.train": moved})]
    assert warm == [row["input"] for row in expected["results"]] != held_out("new")


@pytest.mark.parametrize("stored", ["format_1", "format_2"], indirect=True)  # Format 3's layouts have one object.
@pytest.mark.parametrize("case", ["layout"])
def test_a_loaded_run_obeys_what_is_assigned_to_its_config(expected):
    run = jtrain.load("export")
    run.config.predict.write, run.config.decode.max_length = False, 1
    (row,) = run.predict(expected["inputs"][0])
    assert len(row["objects"]) == 1 < len(expected["predictions"][0]["objects"])
    assert not Path("export/predictions").exists()


@pytest.mark.parametrize("stored", ["format_2"], indirect=True)
@pytest.mark.parametrize("case", ["clevr_generator"])
def test_assigning_another_question_compiles_nothing(expected):
    run = jtrain.load("export")
    questions = "is there a red thing", "is there a blue thing"
    programs = [run.predict({"question": question})[0] for question in questions]
    with compilations() as compiled:
        for question, row in zip(questions, programs, strict=True):
            run.config.predict.question = question
            assert run.predict({}) == [row]
    assert not compiled


@pytest.mark.parametrize("stored", ["format_2"], indirect=True)
@pytest.mark.parametrize("case", ["clevr_joint"])
def test_a_stored_clevr_run_has_room_in_the_cache_for_its_features(expected):
    assert saved_config("run")["data"]["cache_gb"] == 32
    assert jtrain.get_config("run").data.cache_gb > 80
    replace("run/config.json", '"cache_gb": 32.0', '"cache_gb": 0.0')
    assert jtrain.get_config("run").data.cache_gb == 0


def identity(row):
    return {key: row[key] for key in ("input", "image_id", "true_program") if key in row}


@pytest.mark.parametrize("case", CASES)
def test_a_run_still_refuses_to_resume_on_changed_data(stored, case, expected):
    CHANGES[case]()
    with pytest.raises(jtrain.InputError, match=r"data.* changed"):
        resume("run", 2)
    assert rows(Path("run")) == rows(stored / case / "run")


@pytest.mark.parametrize("case", slow(*CASES))
def test_a_new_run_stores_its_weights_state_and_assets_under_the_same_names(stored, case, expected):
    run = jtrain.train(jtrain.get_config(saved_config("run"), {"steps": 0}), "new")
    new, old = stored_names("new"), stored_names("run")
    assert new.pop("assets") >= old.pop("assets")  # OCR has gained `normalise` since format 1.
    added = {"tuned/calibration", "tuned/doubt_limits"} if case == "ocr" and stored.name != "format_3" else set()
    assert new["training"] == old["training"]
    assert new["weights"] >= old["weights"] and len(new["weights"] - old["weights"]) == len(added)
    assert run.weights().keys() - added == safetensors.numpy.load_file("export/weights.safetensors").keys()


@pytest.mark.parametrize("recipe", ["mlp", *slow("caption", "classify", "clevr", "csg", "layout", "ocr")])
def test_a_run_on_demo_data_still_resumes(stored, recipe):
    folder = Path("demo", recipe)
    resume(folder, 1)
    assert rows(folder)[:-2] == rows(stored / folder)
    before, after = rows(folder, "valid")
    assert after["count"] == before["count"]
