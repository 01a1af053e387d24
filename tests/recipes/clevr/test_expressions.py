"""Referring expressions: their masks, their files, and a model that draws them."""

import itertools
import json
import shutil
import types

import h5py
import numpy as np
import pytest
from PIL import Image

import jtrain
from jtrain.errors import InputError
from jtrain.recipes.clevr import programs
from jtrain.recipes.clevr.data import demo, masks, symbolic
from tests.recipes.clevr.support import as_nodes, recipe_for, tiny
from tests.support import rows

SIZE = [32, 40]
KEYS = {"data.scene_size": [64, 80], "model.mask.size": SIZE, "decode.max_length": 14}
KEYS |= {"model.pixels.size": SIZE, "model.mask.widths": [32]}


def run_lengths(mask):
    runs = [len([*run]) for _, run in itertools.groupby(mask.ravel())]
    return ",".join(map(str, [0] * int(mask[0, 0]) + runs))


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Ten built-in expressions about two scenes, as CLEVR-Ref+'s archive lays them out."""
    folder = tmp_path_factory.mktemp("ref")
    for name in ("refexps", "scenes", "images/train"):
        (folder / name).mkdir(parents=True)
    asked, labels = demo.DemoData("valid", 2).questions("expressions"), demo.DemoData("valid", 2).labels((64, 80))
    described, records, regions = [*demo.DemoData("valid", 2).scene_graphs("expressions")], [], []
    for image, scene in enumerate(described):
        scene |= {"image_index": image, "image_filename": f"CLEVR_train_{image:06}.png"}
        scene["obj_mask"] = {i + 1: run_lengths(labels[image] == i) for i in range(len(scene["objects"]))}
        Image.fromarray(demo.DemoData("valid", 2).images((64, 80))[image]).save(
            folder / "images/train" / scene["image_filename"]
        )
    for row, image in enumerate(asked.images.tolist()):
        tree = programs.parse(asked.tokens["functions"].row(row))
        nodes = [{"type": node.pop("function")} | node for node in as_nodes(tree, [])]
        nodes[-1]["_output"] = symbolic.execute(tree, described[image])
        records.append({"refexp": " ".join(asked.tokens["words"].row(row)), "program": nodes, "refexp_family_index": 0})
        records[-1] |= {key: described[image][key] for key in ("image_index", "image_filename")}
        regions.append(np.isin(labels[image], nodes[-1]["_output"]))
    file = folder / "refexps/clevr_ref+_train_refexps.json"
    file.write_text(json.dumps({"refexps": records}))
    (scenes := folder / "scenes/clevr_ref+_train_scenes.json").write_text(json.dumps({"scenes": described}))
    return types.SimpleNamespace(folder=folder, file=file, scenes=scenes, records=records, regions=np.array(regions))


def regions_of(source):
    return np.array([source.example(row, None)["region"] for row in range(len(source))])


def test_every_form_gives_the_same_masks(release, tmp_path):
    keys = KEYS | {"model.mask.size": [64, 80], "data.images": release.folder / "images", "data.scenes": release.scenes}
    source = recipe_for("ref", release.file, **keys).training_data()
    bare = [x | {"program": [node | {"_output": None} for node in x["program"]]} for x in release.records]
    (tmp_path / "bare.json").write_text(json.dumps({"refexps": bare}))
    tokens = source.dataset.tokens
    with h5py.File(tmp_path / "train.h5", "w") as file:
        file.update(refexps=tokens["words"].ids, programs=tokens["functions"].ids, image_idxs=source.dataset.images)
        file.update(answers=release.regions * 0.9, refexp_families=[])
    listed = {"refexp": tokens["words"], "program": tokens["functions"]}
    vocabulary = {
        f"{name}_token_to_idx": dict(zip((*programs.RESERVED_TOKENS, *own.vocabulary.tokens), itertools.count()))
        for name, own in listed.items()
    }
    (tmp_path / "vocab.json").write_text(json.dumps(vocabulary | {"answer_token_to_idx": None}))
    built_in = recipe_for("ref", None, data__demo_examples=2, model__mask__size=[64, 80]).validation_data()["valid"]
    others = [recipe_for("ref", tmp_path / name, **keys).training_data() for name in ("bare.json", "train.h5")]
    for each in (source, built_in, *others):
        np.testing.assert_array_equal(regions_of(each), release.regions)
    with h5py.File(shutil.copy(tmp_path / "train.h5", tmp_path / "changed.h5"), "r+") as file:
        file["answers"][3] = 1 - file["answers"][3]
    changed = recipe_for("ref", tmp_path / "changed.h5", **keys).training_data()
    assert changed.fingerprint() != others[1].fingerprint()


def test_the_masks_are_in_the_fingerprint_and_the_test_split_has_its_own(release, tmp_path):
    content = json.loads(release.scenes.read_text())
    for scene in content["scenes"]:
        scene["obj_mask"] = dict(zip(scene["obj_mask"], reversed(scene["obj_mask"].values()), strict=True))
    (other := tmp_path / "scenes.json").write_text(json.dumps(content))
    recipe = recipe_for("ref", release.file, data__test=release.file, data__test_scenes=other, **KEYS)
    own, changed = recipe.training_data(), recipe.test_data()
    assert own.fingerprint() != changed.fingerprint() and (regions_of(own) != regions_of(changed)).any()
    assert own.fingerprint() == recipe_for("ref", release.file, **KEYS).training_data().fingerprint()


def test_resizing_does_not_wear_a_mask_away(release):
    small = regions_of(recipe_for("ref", release.file, **KEYS).training_data())
    assert small.mean() == pytest.approx(release.regions.mean(), rel=0.1)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"1": "', '"1": "7,', "a mask has 5,127 pixels, but data.scene_size is"),
        ("obj_mask", "masks", "it lacks 'obj_mask'"),
        ("_train_", "_val_", "do not belong together"),
        ('"scenes"', '"images"', "must hold"),
    ],
)
def test_scenes_that_do_not_fit_are_refused(release, tmp_path, old, new, cause):
    (tmp_path / "scenes.json").write_text(release.scenes.read_text().replace(old, new))
    with pytest.raises(InputError, match=cause):
        recipe_for("ref", release.file, data__scenes=tmp_path / "scenes.json", **KEYS).training_data()


@pytest.mark.parametrize(
    ("value", "among", "expected"),
    [
        ("the first one of the,from left", "scene", [2]),
        ("the third one of the,from right", "scene", [2]),
        ("the second one of the,from front", "scene", [0]),
        ("the first one of the,from left", "filter_color[red] scene", [0]),
        ("the third one of the,from left", "filter_color[red] scene", None),
        ("the first one of the,from left", "filter_color[blue] scene", None),
    ],
)
def test_ordinals(value, among, expected):
    things = ("red", [20, 1, 9]), ("red", [30, 2, 8]), ("blue", [10, 3, 12])
    scene = {"objects": [{"color": color, "pixel_coords": place} for color, place in things]}
    tree = programs.parse(programs.split_program(f"filter_ordinal[{value}] {among}"))
    if expected is None:
        with pytest.raises(symbolic.IllPosedError):
            symbolic.execute(tree, scene)
    else:
        assert symbolic.execute(tree, scene) == expected


@pytest.mark.parametrize(("columns", "expected"), [(2, ["partially visible", "fully visible"]), (1, None), (0, None)])
def test_a_fifth_of_its_box_hides_an_object(columns, expected):
    near = np.tile(np.arange(20) >= 10 - columns, (10, 1))
    assert masks.visibility([~near, near], [(0, 0, 10, 10), (10 - columns, 0, 10, 10)], [9, 5]) == expected


@pytest.fixture(scope="module")
def trained(release):
    config = tiny("ref", steps=250, data__train=release.file, data__valid=release.file, **KEYS)
    return jtrain.train(config, release.folder / "run")


def test_the_scores_are_those_of_the_written_masks(release, trained, tmp_path):
    run = jtrain.load(release.folder / "run", overrides={"predict.output": tmp_path})
    truth, scores = regions_of(recipe_for("ref", release.file, **KEYS).training_data()), trained.evaluate()
    small = [
        Image.open(release.folder / "images/train" / x["image_filename"]).resize(SIZE[::-1]) for x in release.records
    ]
    printed = run.predict(
        [{"image": x, "question": own["refexp"]} for x, own in zip(small, release.records, strict=True)]
    )
    found = np.array([Image.open(row["mask"]) for row in printed])
    intersections, unions = (found & truth).sum((1, 2)), (found | truth).sum((1, 2))
    assert scores["iou"] == pytest.approx(intersections.sum() / unions.sum()) and scores["iou"] > 0.6
    assert scores["mean_iou"] == pytest.approx((intersections / np.maximum(unions, 1)).mean())


def test_the_last_modules_mask_is_the_whole_programs(release, trained, tmp_path):
    run = jtrain.load(release.folder / "run", overrides={"predict.output": tmp_path, "predict.modules": True})
    row = run.predict(release.file)[0]
    assert [step["function"] for step in row["modules"]][-1] == programs.from_nodes(release.records[0]["program"])[0]
    first, last, whole = (np.array(Image.open(x["overlay"])) for x in (row["modules"][0], row["modules"][-1], row))
    assert whole.shape == (64, 80, 3) and (last == whole).all() and (first != whole).any()


def test_the_reward_is_each_examples_iou(release, trained, tmp_path):
    keys = KEYS | {"data.train": release.file, "init_from": release.folder / "run", "reinforce.temperature": 0.01}
    jtrain.train(tiny("ref", steps=1, batch_size=10, train__on_programs=False, train__engine=False, **keys), tmp_path)
    assert rows(tmp_path, "train")[0]["reward"] == pytest.approx(trained.evaluate()["mean_iou"], abs=1e-4)
