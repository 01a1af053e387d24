"""The label files of other trainers."""

import itertools
import json
import zipfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from jtrain.data.formats.images import decode, encode_png
from jtrain.errors import InputError
from tests.recipes.ocr.page_support import corners_of, draw_page, ink_of, write
from tests.support import draw_line, recipe_for

LABELS = ["Việt 12", 'a, "b"', "=1+1 see x.png too", "007"]
NAMES = [f"line {number}.png" for number in range(len(LABELS))]
PAIRS = [*zip(NAMES, LABELS, strict=True)]


def write_images(folder, names=NAMES):
    for name, label in zip(names, LABELS, strict=True):
        write(folder / name, draw_line(label))


def assert_has_the_lines(path, **keys):
    split = recipe_for(path, **keys).splits.train
    assert split.dataset.labels(split.rows) == LABELS
    for row, label in zip(split.rows.tolist(), LABELS, strict=True):
        assert np.array_equal(ink_of(decode(split.dataset.content(row))), ink_of(draw_line(label)))


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


CSV = "file_name,text\n" + "".join(f'{name},"{label.replace(chr(34), 2 * chr(34))}"\n' for name, label in PAIRS)


@pytest.mark.parametrize(
    ("file", "images", "content"),
    [
        ("metadata.jsonl", "", json_lines({"file_name": name, "id": 1, "text": label} for name, label in PAIRS)),
        ("metadata.csv", "", CSV),
        ("labels.json", "images", json.dumps(dict(PAIRS))),
        ("labels.json", "", json.dumps(dict(PAIRS), indent=2)),
        ("labels.json", "", json.dumps([{"image": name, "label": label} for name, label in PAIRS])),
        ("label.txt", "", "".join(f"{name}  {label} \n\n" for name, label in PAIRS)),
    ],
    ids=["jsonl", "csv", "docTR", "indented", "list", "spaced"],
)
def test_a_listing_is_read_by_its_name_or_its_folder(tmp_path, file, images, content):
    write_images(tmp_path / images)
    assert_has_the_lines(write(tmp_path / file, "\ufeff" + content.replace("\n", "\r\n")))
    assert_has_the_lines(tmp_path)


@pytest.mark.parametrize(("file", "images"), [("lines.txt", ""), ("ascii/lines.txt", "lines/a01/a01-000u")])
def test_iam(tmp_path, file, images):
    write_images(tmp_path / images, [f"a01-000u-0{number}.png" for number in range(4)])
    rows = [f"a01-000u-0{n} {'err' if n else 'ok'} 154 19 4 7 16 8 {x.replace(' ', '|')}" for n, x in enumerate(LABELS)]
    assert_has_the_lines(write(tmp_path / file, "#--- lines.txt ---#\n#\tformat\n" + "\n".join(rows)))


def test_paddle_boxes_are_cut_out_and_illegible_ones_left(tmp_path):
    page, boxes = draw_page(LABELS, (300, 240))
    write(tmp_path / "scans/p.png", page)
    marked = [{"transcription": x, "points": corners_of(box)} for x, box in zip(LABELS, boxes, strict=True)]
    marked += [marked[0] | {"transcription": "###"}, marked[0] | {"difficult": True}]
    for file in ("Label.txt", "scans/Label.txt"):
        assert_has_the_lines(write(tmp_path / file, f"scans/none.png\t[]\nscans/p.png\t{json.dumps(marked)}\n"))
    from_a_spreadsheet = json.dumps(marked).replace('"', '""')
    assert_has_the_lines(write(tmp_path / "Label.txt", f'"scans/p.png"\t"{from_a_spreadsheet}"'))


def write_parquet(file, images, labels=LABELS):
    file.parent.mkdir(exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table({"text": labels, "image": images}), file, row_group_size=3)
    return file


CONTENTS = [encode_png(draw_line(label)) for label in LABELS]


@pytest.mark.parametrize(
    "images",
    [
        CONTENTS,
        NAMES,
        [{"bytes": content, "path": None} for content in CONTENTS],
        pyarrow.array(
            [{"path": name} for name in NAMES], pyarrow.struct({"bytes": pyarrow.binary(), "path": pyarrow.string()})
        ),
    ],
    ids=["bytes", "paths", "embedded", "linked"],
)
def test_parquet(tmp_path, images):
    write_images(tmp_path)
    assert_has_the_lines(write_parquet(tmp_path / "lines.parquet", images))


def test_parquet_shards_are_joined_but_splits_are_not(tmp_path):
    for number in range(2):
        write_parquet(tmp_path / f"data/train-{number}.parquet", CONTENTS[2 * number :][:2], LABELS[2 * number :][:2])
    assert_has_the_lines(tmp_path)
    write_parquet(tmp_path / "data/test-0.parquet", CONTENTS, [None, *LABELS[1:]])
    with pytest.raises(InputError, match=r"the splits test and train.*train\*\.parquet"):
        recipe_for(tmp_path).training_data()
    assert_has_the_lines(tmp_path / "data/train*.parquet")
    with pytest.raises(InputError, match=r"1 bad row:\n.*test-0.parquet:1: the image has no label"):
        recipe_for(tmp_path / "data/test-0.parquet").training_data()


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("a.jsonl", json_lines([{"file_name": NAMES[0], "text": 4.5}]), r"a.jsonl:1: .* the label 4.5, which is not"),
        ("a.jsonl", json_lines([{"file_name": NAMES[0], "text": "a"}]) + "{oops", r"a.jsonl:2: .* not a JSON object"),
        ("a.jsonl", json_lines([{"file_name": NAMES[0], "words2": "a"}]), r"no column text, only file_name, words2"),
        ("a.jsonl", json_lines([{"input": NAMES[0], "label": "a", "text": "b"}]), r"columns label and text. Choose"),
        ("labels.json", json.dumps({NAMES[0]: "a", NAMES[1]: None}), r"line 1.png has no label"),
        (
            "a.txt",
            f"{NAMES[0]} a\n{NAMES[1]} b\n{NAMES[2]}\n",
            r"a.txt:3: 'line 2.png' is not an image's path, a space",
        ),
        ("a.jsonl", json_lines([{"image": NAMES[0]}, {"image": NAMES[1], "text": "a"}]), r":1: .* has no label"),
        ("a.json", "// mine\n{}", r"a.json:1: this is not valid JSON"),
        ("a.parquet", "not Parquet", r"a.parquet cannot be read as Parquet"),
        ("a.json", json.dumps({"images": [], "annotations": []}), r"looks like COCO's JSON.\njtrain reads .* ALTO"),
        ("a.json", json.dumps([{"annotations": []}]), r"looks like an export from Label Studio.\njtrain reads"),
        ("a.html", "<html><div class='ocr_page'></div></html>", r"looks like hOCR.*\njtrain reads"),
        ("a.txt", "1,2,3,4,5,6,7,8,TOTAL\n", r"looks like ICDAR's rows of boxes.\njtrain reads"),
        ("a.txt", "\n".join(NAMES), r"looks like a list of images with no texts"),
        ("a.txt", "Once upon a time\nthere was", r"looks like plain text.*data.corpus"),
        ("a.pdf", "%PDF-1.4", r"looks like a PDF.*--pages.*\njtrain reads"),
        ("a.png", draw_line("a"), r"looks like an image"),
    ],
    ids=itertools.count(),
)
def test_faults_and_unknown_formats_are_named(tmp_path, file, content, message):
    write_images(tmp_path)
    with pytest.raises(InputError, match=message):
        recipe_for(write(tmp_path / file, content)).training_data()


@pytest.mark.parametrize("name", ["[1] a.png", "{a}.png", "<a>.png", "ARROW1.png", "GIF8.png", "PAR1.png"])
def test_an_annotation_file_is_not_mistaken_for_another_format(tmp_path, name):
    write_images(tmp_path, names := [name, *NAMES[1:]])
    assert_has_the_lines(write(tmp_path / "a.txt", "\n".join(map("\t".join, zip(names, LABELS, strict=True)))))


def test_an_archive_and_a_folder_of_several_splits_are_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "export.zip", "w") as archive:
        archive.writestr("p.xml", "")
    with pytest.raises(InputError, match="looks like an archive"):
        recipe_for(tmp_path / "export.zip").training_data()
    for split in ("train", "test"):
        write(tmp_path / split / "metadata.csv", CSV)
    with pytest.raises(InputError, match="several lists of labels"):
        recipe_for(tmp_path).training_data()
