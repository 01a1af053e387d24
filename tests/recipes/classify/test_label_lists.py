"""Cells with several findings, and classes whose names only look like that."""

import csv

import pytest
from PIL import Image

import jtrain
from tests.recipes.classify.support import recipe_for

FINDINGS = [["disc"], ["box"], ["bar"], ["disc", "box"], ["bar", "disc"]]


def write(file, cells, column="label"):
    for number in range(len(cells)):
        Image.new("L", (8, 8), number).save(file.parent / f"{number}.png")
    with file.open("w", newline="") as opened:
        csv.writer(opened).writerows([("image", column), *((f"{n}.png", cell) for n, cell in enumerate(cells))])
    return file


def read(dataset):
    return [{name for name, label in zip(dataset.tasks.names, row, strict=True) if label} for row in dataset.labels]


@pytest.mark.parametrize("column", ["label", "labels", "Finding Labels"])
@pytest.mark.parametrize("join", ["|".join, "; ".join, ",".join, " ".join, repr])
def test_they_are_findings_in_training_and_in_validation(join, column, tmp_path):
    train = write(tmp_path / "train.csv", [*map(join, FINDINGS)], column)
    valid = write(tmp_path / "valid.csv", [*map(join, (["box", "bar"], [], ["disc"]))], column)
    recipe = recipe_for(train, data__valid=valid)
    assert recipe.tasks == (["bar", "box", "disc"], False)
    assert read(recipe.splits.dataset("train")) == [*map(set, FINDINGS)]
    assert read(recipe.splits.dataset("valid")) == [{"box", "bar"}, set(), {"disc"}]


@pytest.mark.parametrize(
    "names", [["tench, Tinca tinca", "goldfish, Carassius"], ["golden retriever", "labrador retriever", "pug"]]
)
def test_a_comma_or_a_space_may_be_part_of_a_name(names, tmp_path):
    assert recipe_for(write(tmp_path / "train.csv", names * 2)).tasks == (sorted(names), True)


@pytest.mark.parametrize(
    ("names", "separator", "count"), [(["Portland, OR", "Salem, OR"], ",", 3), (["dog", "hot", "hot dog"], "space", 2)]
)
def test_where_it_is_unclear_the_key_decides(names, separator, count, tmp_path):
    file = write(tmp_path / "train.csv", names * 2)
    with pytest.raises(jtrain.InputError, match=f"data.separator={separator} "):
        recipe_for(file).training_data()
    assert recipe_for(file, data__separator="none").tasks == (names, True)
    assert len(recipe_for(file, data__separator=separator).tasks.names) == count


def test_a_picture_that_the_crop_would_mostly_lose_is_named(tmp_path, messages):
    file = write(tmp_path / "train.csv", ["a", "b"] * 2)
    Image.new("L", (100, 8)).save(tmp_path / "1.png")
    recipe_for(file, data__valid=file).training_data()
    assert f"long and narrow, the first at {file}:3" in messages.text
