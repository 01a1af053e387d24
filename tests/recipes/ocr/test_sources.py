"""Tables, folders of pairs and LMDB data sets give the lines that an annotation file gives."""

import csv
import io
import pickle
import shutil
import unicodedata

import lmdb
import pytest

import jtrain
from tests.support import LABELS, draw_line, recipe_for, write_lines

TEXTS = [*LABELS, 'a, "b"; c', "007", "NA"]


@pytest.fixture
def clean(tmp_path):
    return recipe_for(write_lines(tmp_path, TEXTS), quoted=False).training_data()


def assert_same_lines(address, clean, **keys):
    source = recipe_for(address, **keys).training_data()
    assert source.texts == clean.texts and source.fingerprint() == clean.fingerprint()
    assert (pickle.loads(pickle.dumps(source)).example(2, None)["image"] == clean.example(2, None)["image"]).all()


def table(header, row, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **dialect).writerows([header, *(row(f"img/lines{i}.png", text) for i, text in enumerate(TEXTS))])
    return buffer.getvalue()


def plain(**dialect):
    return table(["path", "text"], lambda *cells: cells, **dialect)


TABLES = {
    "csv": plain(),
    "semicolons": plain(delimiter=";"),
    "a spreadsheet's tsv": plain(delimiter="\t"),
    "a script's tsv": plain(delimiter="\t", quoting=csv.QUOTE_NONE, quotechar=None),
    "all quoted": "\ufeff" + plain(quoting=csv.QUOTE_ALL),
    "title": "sep=,\nMy lines,\n,\n" + plain() + ",\n",
    "two files joined": plain().replace("img/lines4", "\ufeffpath,text\nimg/lines4"),
    "pandas": table(["", "Label", "Writer", " File Name"], lambda path, text: [3, text, "x", path]),
}


@pytest.mark.parametrize("form", TABLES)
def test_a_table_with_a_header(tmp_path, clean, form):
    (tmp_path / "table.csv").write_bytes(TABLES[form].encode())
    assert_same_lines(tmp_path / "table.csv", clean)


def test_columns_can_be_named(tmp_path, clean):
    (tmp_path / "table.csv").write_bytes(table(["Ảnh", "text", "chữ"], lambda path, text: [path, 1, text]).encode())
    assert_same_lines(tmp_path / "table.csv", clean, path_column="ảnh", text_column="chữ")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,text,label\nimg/lines0.png,a,b", ":1: .*text and label.*data.text_column"),
        ("path,text\nimg/lines0.png,a, b", ":2: more than 2 columns"),
        ('path,text\nimg/lines0.png,"a"\nimg/lines0.png,Dear Sir,', ":3: more than 2 columns"),
        ("path,text,note\nimg/lines0.png,a\nimg/lines0.png,1,234", ":2: .* has 2 of the header's 3"),
        ("path,text\n\nimg/lines0.png", ":3: .* has 1 of the header's 2 columns"),
        ('path,text\nimg/lines0.png,a\nimg/lines0.png,"open\nimg/lines1.png,b', ":3: this row is not valid CSV"),
        (
            'path,text\nimg/lines0.png,"a\nimg/lines1.png,b"\nimg/gone.png,c',
            r"(?s):2: the text runs over 2 lines.*:4: .*gone",
        ),
        ("bild,zeile\nimg/lines0.png,a", ":1: .*data.path_column"),
    ],
)
def test_an_unclear_table_is_refused_by_line(tmp_path, clean, content, message):
    (tmp_path / "table.csv").write_text(content)
    with pytest.raises(jtrain.InputError, match=message):
        recipe_for(tmp_path / "table.csv").training_data()


@pytest.fixture
def pairs(tmp_path, clean):
    folder = tmp_path / "pairs"
    (folder / "page 2").mkdir(parents=True)
    for index, text in enumerate(TEXTS):
        stem = folder / ("page 2" if index > 5 else "") / f"{index:02}.v1"
        shutil.copy(tmp_path / f"img/lines{index}.png", f"{stem}{['.png', '.bin.png', '.nrm.PNG'][index % 3]}")
        forms = text, f"\ufeff{text}\r\n", unicodedata.normalize("NFD", text) + "\n\n"
        stem.with_name(stem.name + ".gt.txt").write_bytes(forms[(index + 2) % 3].encode())
    return folder


def test_a_folder_of_pairs(pairs, clean, messages):
    draw_line("other form").save(pairs / "01.v1.nrm.png")
    draw_line("no label").save(pairs / "page.png")
    assert_same_lines(pairs, clean)
    assert f"1 images have no .gt.txt and are left out, such as {pairs}/page.png" in messages.text


def test_bad_pairs_are_reported_together_or_skipped(pairs):
    (pairs / "00.v1.png").unlink()
    (pairs / "01.v1.gt.txt").write_bytes("café".encode("cp1252"))
    (pairs / "02.v1.gt.txt").write_text("two\nlines")
    draw_line("x").save(pairs / "03.v1.tif")
    (pairs / "04.v1.bin.png").write_text("not an image")
    with pytest.raises(jtrain.InputError) as error:
        recipe_for(pairs).training_data()
    causes = "no image", "not UTF-8", "2 lines of text", "both 03.v1.png and 03.v1.tif", "not an image"
    for index, (line, cause) in enumerate(zip(str(error.value).splitlines()[1:-1], causes, strict=True)):
        assert f"{pairs}/0{index}.v1.gt.txt: " in line and cause in line
    assert recipe_for(pairs, skip_bad_rows=True).training_data().texts == TEXTS[5:]


def test_a_folder_without_labels_says_what_it_needs(tmp_path, clean):
    with pytest.raises(jtrain.InputError, match=r"no \.gt\.txt file"):
        recipe_for(tmp_path / "img").training_data()


def test_real_pairs(real_data, messages):
    source = recipe_for(real_data / "ocr/uw3").training_data()
    assert source.texts == [file.read_text().strip() for file in sorted((real_data / "ocr/uw3").glob("*.gt.txt"))]
    assert len(source) == 60 and "too much text" not in messages.text


def write_lmdb(tmp_path, first=0, labels=b"label"):
    with lmdb.open(str(tmp_path / "train_data"), map_size=2**40) as environment, environment.begin(write=True) as put:
        for index, text in enumerate(TEXTS):
            put.put(b"image-%09d" % (first + index), (tmp_path / f"img/lines{index}.png").read_bytes())
            put.put(labels + b"-%09d" % (first + index), text.encode())
            if not first:
                put.put(b"path-%09d" % index, b"img/lines%d.png" % index)
        put.put(b"num-samples", b"%d" % (len(TEXTS) - 1 + first))
    return tmp_path / "train_data"


@pytest.mark.parametrize("first", [0, 1])
def test_lmdb_is_read_whole_and_left_untouched(tmp_path, clean, first):
    folder = write_lmdb(tmp_path, first)
    (folder / "lock.mdb").unlink()
    assert_same_lines(folder, clean, valid=folder / "data.mdb")
    assert [file.name for file in folder.iterdir()] == ["data.mdb"]


@pytest.mark.parametrize(
    ("keep", "message"), [(3 * 4096, "cut short"), (100, "cannot be read as LMDB"), (None, "no keys")]
)
def test_a_damaged_or_foreign_lmdb_is_refused(tmp_path, clean, keep, message):
    file = write_lmdb(tmp_path, labels=b"label" if keep else b"class") / "data.mdb"
    file.write_bytes(file.read_bytes()[:keep])
    with pytest.raises(jtrain.InputError, match=message):
        recipe_for(file.parent).training_data()
