"""The commands, flags, names, arguments, hooks and config keys that each release's manual shows. None may go.

The records in tests/format_* also list defaults. Those may be corrected.
"""

import contextlib
import inspect
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from flax.traverse_util import flatten_dict

import jtrain
from jtrain.config.loading import resolve_config
from jtrain.main import main
from tests import every_hook
from tests.every_hook import CALLS, EveryHook
from tests.support import RELEASES, latest_weights, rows

CONFIG = f"--config={every_hook.__file__}"
PARAMETERS = ["params/body/bias", "params/body/kernel", "params/head/bias", "params/head/kernel"]
PATHS = ["own/number", "own/progress", "own/refreshed", *PARAMETERS, "tuned/offset"]


def each_released(section):
    """Run a test for each entry of a section of each release's interface."""
    cases = [
        pytest.param(release, name, id=f"{folder}-{name}")
        for folder, release in RELEASES.items()
        for name in release[section]
    ]
    return pytest.mark.parametrize(("release", "name"), cases)


@pytest.fixture(autouse=True)
def keep_the_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])


@each_released("commands")
def test_a_command_takes_what_it_took(release, name, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "10000")
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
    usage, _, rest = capsys.readouterr().out.partition("\n")
    assert usage.startswith(f"usage: jtrain {name} ")
    flags = dict(release["commands"][name])
    positionals = flags.pop("positionals")

    # What the usage line has outside brackets is required.
    usage = re.sub(r" \[\S+ \.\.\.\]", "...", usage.removeprefix(f"usage: jtrain {name}"))
    usage = re.sub(r"(--[\w-]+) \[[^\]]+\]", r"\1", usage)  # A value that may be left out.
    required = re.sub(r"\[[^\]]*\]", "", usage)
    assert set(re.findall(r"--[\w-]+", required)) <= {flag for flag in flags if flags[flag].get("required")}
    words = re.sub(r"--[\w-]+ \S+", "", required).split()
    assert [word.endswith("...") for word in words] == [word.endswith("...") for word in positionals]

    entries = {entry.split()[0]: entry for entry in re.split(r"\n  (?=--)", rest)[1:]}
    for flag, was in flags.items():
        value = re.search(rf"{flag}(?: ([^\s\]]+)|\])", usage)
        assert value, flag
        assert (0 if not value[1] else "+" if value[1].endswith("...") else 1) == was["values"], flag
        assert set(was.get("choices", ())) <= set(re.findall(r"\w+", entries[flag])), flag


def assert_callable_as_before(function, recorded):
    """`recorded` is a signature without its annotations, as in `folder, *, checkpoint='best'`."""
    now = dict(inspect.signature(function).parameters)
    positional = [name for name, parameter in now.items() if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    by_position = True
    for position, entry in enumerate(filter(None, recorded.split(", "))):
        name, _, default = entry.removeprefix("**").partition("=")
        if name == "*":
            by_position = False
            continue
        assert name in now, f"{function} has lost {name}"
        if by_position and not entry.startswith("**"):
            assert positional[position : position + 1] == [name], f"{function} has moved {name}"
        parameter = now.pop(name)
        if default:
            assert parameter.default is not parameter.empty, f"{function} now requires {name}"
    added = [x for x in now.values() if x.default is x.empty and x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    assert not added, f"{function} now requires {added}"


def public(name):
    """Return what a name such as `load` or `nn.Conv` stands for."""
    package, _, name = name.rpartition(".")
    module = getattr(jtrain, package) if package else jtrain
    assert name in module.__all__
    return getattr(module, name)


def test_every_public_name_is_still_there():
    for name in RELEASES["format_3"]["names"]:
        public(name)


@each_released("functions")
def test_a_function_is_called_as_it_was(release, name):
    assert_callable_as_before(public(name), release["functions"][name])


@each_released("classes")
def test_a_class_has_what_it_had(release, name):
    now, was = public(name), release["classes"][name]
    assert was.get("base", "object") in [base.__name__ for base in now.__mro__]
    if "constructor" in was:
        assert_callable_as_before(now, was["constructor"])
    if fields := was.get("fields"):
        instance = now(*range(len(fields)))
        assert [getattr(instance, field) for field in fields] == [*range(len(fields))]
    for method, signature in was.get("methods", {}).items():
        assert_callable_as_before(getattr(now, method), signature)
    assert set(getattr(now, "__abstractmethods__", ())) <= set(was.get("abstract", ()))
    assert [attribute for attribute in was.get("class_attributes", ()) if not hasattr(now, attribute)] == []


def spelled(config, keys):
    """Return these keys' values as JSON, in which 1, 1.0 and True differ."""
    values = flatten_dict(config.to_dict(), sep=".")
    return {key: json.dumps(values[key]) for key in keys if key in values}


@each_released("recipe_keys")
def test_a_recipe_has_its_keys_and_each_takes_the_value_that_it_had(release, name):
    values = {key: value for key, (value, _) in (release["core_keys"] | release["recipe_keys"][name]).items()}
    assert values.keys() <= flatten_dict(jtrain.default_config(name).to_dict(), sep=".").keys()
    # Each may be given as on the command line, where an optional one takes None.
    config = jtrain.get_config({"recipe": name}, {key: str(value) for key, value in values.items()})
    assert spelled(config, values) == {key: json.dumps(value) for key, value in values.items()}


@each_released("recipe_keys")
def test_a_key_may_still_change_when_it_could(release, name):
    keys = resolve_config({"recipe": name}).keys
    for key, (_, tags) in (release["core_keys"] | release["recipe_keys"][name]).items():
        assert keys[key].on_resume or "resume" not in tags.split(), key
        assert keys[key].in_eval or "eval" not in tags.split(), key


@each_released("recipe_keys")
def test_a_key_is_a_path_if_it_was(release, name):
    for key, (_, tags) in (release["core_keys"] | release["recipe_keys"][name]).items():
        kind, *tags = tags.split()
        if kind == "str" and "optional" in tags and key != "recipe":
            with contextlib.suppress(jtrain.InputError):  # A key with a few choices takes no path.
                value = jtrain.get_config({"recipe": name}, {key: "./x"})[key]
                assert Path(value).is_absolute() == ("path" in tags), key


def test_the_shipped_configs_keep_their_names(capsys):
    assert main(["list"]) == 0
    released = {name for release in RELEASES.values() for name in release["configs"]}
    assert released <= set(re.findall(r"^\s*(\w+)", capsys.readouterr().out, re.MULTILINE))


@each_released("configs")
def test_a_users_copy_of_a_shipped_config_is_still_accepted(release, name):
    values = release["configs"][name]
    assert jtrain.get_config(name).recipe == values["recipe"]
    config = jtrain.default_config(values["recipe"])
    config.update_from_flattened_dict(values)
    assert json.loads(json.dumps(flatten_dict(jtrain.get_config(config).to_dict(), sep="."))).items() >= values.items()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder with data and a run of the recipe that overrides every hook, and the calls that training made."""
    folder = tmp_path_factory.mktemp("every_hook")
    for name, values in {"train": [1, 2, 3, 4], "valid": [5, 6, 7], "other": [8]}.items():
        (folder / f"{name}.json").write_text(json.dumps(values))
    CALLS.clear()
    with contextlib.chdir(folder):
        jtrain.train(every_hook.__file__, "run")
    return folder, dict(CALLS)


@pytest.fixture
def in_a_copy(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(trained[0], tmp_path / "copy"))
    CALLS.clear()


def test_an_own_recipe_has_its_keys_and_attributes(in_a_copy):
    was = RELEASES["format_1"]["classes"]["Recipe"]
    assert {*was["methods"], *was["class_attributes"], "__init__"} <= vars(EveryHook).keys()
    keys = {"model.scale": "2", "own.count": "3", "own.strict": "true", "own.names": "['a']", "own.head_from": "run"}
    config = jtrain.get_config(every_hook.__file__, keys | {"precision": "bfloat16"})
    own = {"head_from": str(Path.cwd() / "run"), "backbone": None, "count": 3, "strict": True, "names": ["a"]}
    assert config.own.to_dict() == own | {"deep": {"rate": 0.5}}
    assert (config.data.more, config.data.other) == ([str(Path.cwd() / "more.json")], str(Path.cwd() / "other.json"))
    assert (config.steps, config.checkpoint.metric, config.checkpoint.keep) == (4, "worst", 3)
    assert jtrain.get_config(config, {"init_from": "owner/model"}).init_from == "owner/model"
    with pytest.raises(jtrain.InputError, match=r"own\.count"):
        jtrain.get_config(config, {"own.count": "many"})

    recipe = EveryHook(config, None, {"unit": "km"})
    attributes = {name for release in RELEASES.values() for name in release["classes"]["Recipe"]["attributes"]}
    assert [attribute for attribute in attributes if not hasattr(recipe, attribute)] == []
    assert recipe.assets == {"unit": "km", "widths": [2]} and recipe.folder is None
    assert (list(recipe.model.widths), recipe.model.scale, recipe.dtype.name) == ([2], 2.0, "bfloat16")


def test_training_gives_each_hook_what_it_gave(trained):
    folder, calls = trained
    config, assets, inherited = calls["__init__"][0]
    assert config.data.train == str(folder / "train.json") and assets is None and not inherited
    assert calls["fit_assets"] == [{}] and json.loads((folder / "run/widths.json").read_text()) == [2]
    assert calls["frozen"][0] == [path.removeprefix("params/") for path in PARAMETERS]
    assert set(calls["buckets"]) == {"train", "valid", "other"}
    randomness = {(name, type(rng)) for name, rng in calls["example"]}
    # The pass before a round reads the training data as evaluation would.
    assert randomness == {("train", np.random.Generator)} | {(name, type(None)) for name in ("train", "valid", "other")}
    assert {training for *_, training in calls["loss"]} == {True, False}
    for variables, batch, step, _ in calls["loss"]:
        assert variables == ["own", "params", "tuned"] and {"index", "mask", "x", "y"} <= set(batch)
        assert step is jtrain.Step

    def given(hook):
        return {(source.name, tuple(outputs), tuple(sorted(outputs[0]))) for source, outputs in calls[hook]}

    assert given("tune") == {("valid", (0, 1, 2), ("y",))}
    tuned = {("valid", (0, 1, 2), ("offset", "y")), ("other", (0,), ("offset", "y"))}
    assert given("score") == given("figures") == tuned

    weights = latest_weights(folder / "run")
    assert sorted(weights) == PATHS
    assert (weights["own/number"], weights["own/progress"], weights["tuned/offset"]) == (3, 1, 7)
    assert weights["own/refreshed"].tolist() == [2] * 4
    assert weights["params/head/bias"].all() and not weights["params/body/bias"].any()
    (row,) = rows(folder / "run", "valid")
    assert row.items() >= {"rows": 3, "worst:detail": 1, "count": 3, "other/count": 1}.items() and row["other/worst"]
    report = (folder / "run/report.html").read_text("utf-8")
    assert all(text in report for text in ("Gallery of valid", "Gallery of other", "a caption", "a text below"))
    assert (folder / "run/sample.txt").read_text() == "five"
    assert "predict run 5 --note sample.txt" in (folder / "run/train.log").read_text("utf-8")


def test_an_own_recipe_evaluates_exports_and_predicts(in_a_copy, capsys):
    run = jtrain.load("run")
    attributes = {name for release in RELEASES.values() for name in release["classes"]["Run"]["attributes"]}
    assert attributes <= set(dir(run))
    assert run.step == 4 and run.config.own.deep.rate == 0.5
    assert CALLS["__init__"][0][1] == {"unit": "m", "widths": [2]}
    assert main(["eval", "run"]) == 0 and json.loads(capsys.readouterr().out)["other/count"] == 1
    results = [json.loads(line) for line in Path("run/predictions.jsonl").read_text().splitlines()]
    assert results == [{"set": "valid" if x < 8 else "other", "x": x, "offset": 7} for x in (5, 6, 7, 8)]

    assert main(["export", "run", "export"]) == 0 and Path("export/paths.txt").read_text().split() == PATHS
    assert main(["predict", "export", "5", "--note", "hello"]) == 0
    assert json.loads(capsys.readouterr().out) == {
        "input": "5",
        "offset": 7,
        "unit": "m",
        "file": "export/answers/5.txt",
    }
    assert Path("export/answers/5.txt").read_text() == "hello"
    assert not CALLS["tune"] and not CALLS["fit_assets"]
    with pytest.raises(jtrain.InputError, match=r"data\.unit"):
        jtrain.load("run", overrides={"data.unit": "km"})


def test_an_own_recipe_resumes_on_data_that_has_moved_and_not_on_other_data(in_a_copy):
    assert main(["train", CONFIG, "--workdir=run", "--config.steps=5"]) == 0
    assert latest_weights("run")["own/number"] == 4 and not CALLS["fit_assets"]
    Path("other.json").write_text("[9]")
    with pytest.raises(jtrain.InputError, match=r"now 1 examples, \w+ that sum to 9"):
        jtrain.train(jtrain.get_config(every_hook.__file__, {"steps": 6}), "run")


@pytest.mark.parametrize(
    ("key", "paths", "inherited"),
    [("init_from", PATHS, {"unit": "m", "widths": [2]}), ("own.head_from", PARAMETERS[2:], {"unit": "m"})],
)
def test_an_own_recipe_starts_from_a_run(key, paths, inherited, in_a_copy):
    run = jtrain.train(jtrain.get_config(every_hook.__file__, {key: "run", "steps": 0, "data.unit": "km"}), "new")
    assert CALLS["fit_assets"] == [inherited]
    assert CALLS["adapt_weights"] == [(paths, {"unit": "m", "widths": [2]}, PATHS)]
    assert run.weights()["params/head/bias"] == latest_weights("run")["params/head/bias"] + 1


def test_an_own_recipe_starts_from_its_pretrained_backbone(in_a_copy):
    safetensors.numpy.save_file({"params.body.bias": np.float32([3, 4])}, "body.safetensors")
    run = jtrain.train(jtrain.get_config(every_hook.__file__, {"own.backbone": "body.safetensors", "steps": 0}), "new")
    assert CALLS["import_weights"] == [["params.body.bias"]] and run.weights()["params/body/bias"].tolist() == [3, 4]


@pytest.mark.parametrize("file", ["original.pth", "original.npz"])
def test_an_own_recipe_imports_its_originals_checkpoint(in_a_copy, file):
    torch = pytest.importorskip("torch")
    shapes = [(), (), (4,), (3,), (1, 3), (1,), (3, 1), ()]
    state = {path.replace("/", "."): torch.ones(shape) for path, shape in zip(PATHS, shapes, strict=True)}
    torch.save({"state_dict": state, "epoch": 9}, "original.pth")
    np.savez("original.npz", **state)
    assert main(["import", CONFIG, file, "--workdir=imported"]) == 0
    assert [*map(list, CALLS["translate_checkpoints"])] == [[{"epoch": 9}]]
    assert CALLS["fit_assets"] == [{"unit": "imported"}] and CALLS["import_weights"] == [sorted(state)]
    run = jtrain.load("imported")
    assert run.step is None and list(run.config.model.widths) == [3] and run.predict("1")[0]["unit"] == "imported"


def test_an_own_recipe_translates_its_originals_config(in_a_copy):
    Path("original.yml").write_text("iterations: 9\nwidth: 5\n")
    overrides = {"recipe": every_hook.NAME, "seed": "3"}
    config = jtrain.get_config("original.yml", overrides)
    assert CALLS["translate_config"] == [("original.yml", {"iterations": 9, "width": 5}, overrides)]
    assert (config.steps, list(config.model.widths), config.seed) == (9, [5], 3)


def test_an_own_recipe_previews_and_packs(in_a_copy):
    assert main(["preview", CONFIG, "--workdir=new"]) == 0 and Path("new/preview.png").exists()
    assert {(*example["x"].tolist(), example["y"].item()) for example in CALLS["picture"]} == {
        (x, 2 * x) for x in (1, 2, 3, 4)
    }
    assert main(["pack", CONFIG, "pack"]) == 0
    (split,) = json.loads(Path("pack/dataset_info.json").read_text())["splits"]
    assert (split["name"], split["shardLengths"]) == ("train", ["4"])
