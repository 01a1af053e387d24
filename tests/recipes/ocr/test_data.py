import collections
import itertools
import json
import math
import tarfile
import unicodedata
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import jtrain
from jtrain.data.formats.images import encode_png
from jtrain.data.pipeline.batches import BatchReader, row_buckets
from jtrain.recipes.ocr.config import OcrDataConfig
from jtrain.recipes.ocr.data.preprocess import Preprocessor, prediction_width
from jtrain.recipes.ocr.data.source import _ctc_frames
from jtrain.recipes.ocr.data.synthetic.demo import DemoLines
from jtrain.training.job import Job
from tests.support import LABELS, TINY_OCR, recipe_for, write_lines

FORMS = {
    "byte-order mark": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n \n\t\n"),
    "no last line end": str.rstrip,
    "backslashes": lambda text: text.replace("/", "\\"),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "invisible marks": lambda text: text.replace("\t", "\t\u202b").replace("a", "a\u200b").replace("\n", "\u202c\n"),
    "empty third column": lambda text: text.replace("\n", "\t\n"),
    "spaces around cells": lambda text: text.replace("\t", " \t ").replace("\n", " \n"),
    "every cell quoted": lambda text: '"' + text.replace("\t", '"\t"').replace("\n", '"\n"')[:-1],
    "joined files": lambda text: text.replace("\nimg", "\n\ufeffimg"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, form):
    clean = write_lines(tmp_path, name="dòng.txt")
    (tmp_path / "saved.txt").write_bytes(FORMS[form](clean.read_text("utf-8")).encode())
    source = recipe_for(tmp_path / "saved.txt").training_data()
    assert source.texts == LABELS
    assert source.fingerprint() == recipe_for(clean).training_data().fingerprint()


@pytest.mark.parametrize(
    ("written", "quoted", "expected"),
    [
        (['"hello"', "plain"], None, ['"hello"', "plain"]),
        (['5" nail', '"a, b"', '"open'], None, ['5" nail', '"a, b"', '"open']),
        (['"5"" nail"', '"a, b"'], None, ['5" nail', "a, b"]),
        (['"a, b"', "c, d"], None, ['"a, b"', "c, d"]),
        (['"a, b"'], True, ["a, b"]),
        (['"a, b"'], False, ['"a, b"']),
        (["a\u2028b", ""], None, ["a\u2028b", ""]),
    ],
)
def test_quotes_are_text_unless_a_spreadsheet_added_them(tmp_path, written, quoted, expected):
    assert recipe_for(write_lines(tmp_path, written), quoted=quoted).training_data().texts == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("img/lines0.png\tcafé\n".encode("utf-16"), ":1: this is not UTF-8"),
        ("img/lines0.png\ta\n".encode("utf-16-le"), "UTF-16"),
        ("img/lines0.png\ta\nimg/lines1.png\tcafé\n".encode("cp1252"), ":2: this is not UTF-8"),
        (b"", "is empty"),
        (b"img/lines0.png\t\n", "no text in any row"),
        (b"img/lines0.png,a\n", ":1: no row has a tab"),
        (b"bild\tzeile\nimg/lines0.png\ta\n", ":1: .*header"),
        (b'img/lines0.png\t"5"" nail"\nimg/lines1.png\t"one\ntwo"\n', ":2: the quotes .*data.quoted"),
        (b"id\timage\tsentence\n1\timg/lines0.png\ta\n", ":1: .*data.text_column"),
        (b'img/lines0.png\t"a, b"\n', ":1: the quotes .*data.quoted"),
    ],
)
def test_an_unclear_file_is_refused_with_the_cause(tmp_path, content, message):
    file = write_lines(tmp_path)
    file.write_bytes(content)
    with pytest.raises(jtrain.InputError, match=message):
        recipe_for(file).training_data()


@pytest.fixture
def faulty(tmp_path):
    train, valid = write_lines(tmp_path, ["ab", "ba", "aa", "bz", "b"]), write_lines(tmp_path, ["a", "az"], "valid.txt")
    (tmp_path / "img/lines1.png").unlink()
    (tmp_path / "img/lines2.png").write_bytes((tmp_path / "img/lines2.png").read_bytes()[:100])
    (tmp_path / "img/valid0.png").unlink()
    Image.open(tmp_path / "img/lines0.png").resize((2049, 16)).save(tmp_path / "img/wide.png")
    extra = f"\nimg/lines0.png ab\nimg/wide.png\ta\nimg/lines0.png\ta\tb\nimg/lines0.png\t{'a' * 1001}\n"
    train.write_text(train.read_text() + extra)
    return train, valid


def test_all_bad_rows_are_reported_at_once(faulty):
    train, valid = faulty
    with pytest.raises(jtrain.InputError) as error:
        recipe_for(train, valid=valid, vocabulary="ab", normalise=False).training_data()
    heading, *listed, remedy = str(error.value).splitlines()
    expected = [
        (f"{train}:2:", "No such file"),
        (f"{train}:3:", "damaged"),
        (f"{train}:4:", "lacks 'z' (U+007A)"),
        (f"{train}:7:", "no tab"),
        (f"{train}:8:", "4,098 px wide"),
        (f"{train}:9:", "more than 2 columns"),
        (f"{train}:10:", "1,001 characters"),
        (f"{valid}:1:", "No such file"),
    ]
    assert heading == "8 bad rows:" and "skip_bad_rows" in remedy
    assert all(place in line and cause in line for line, (place, cause) in zip(listed, expected, strict=True))


def test_bad_rows_can_be_skipped_and_are_counted(faulty, messages):
    recipe = recipe_for(faulty[0], valid=faulty[1], vocabulary="ab", skip_bad_rows=True)
    assert recipe.training_data().texts == ["ab", "b"]
    assert recipe.validation_data()["valid"].texts == ["az"]
    assert "Skipped 7 bad rows" in messages.text and "Skipped 1 bad row:" in messages.text
    assert f"1 labels have unknown characters, the first at {faulty[1]}:2" in messages.text
    assert "lacks 'z' (U+007A), which will count as errors" in messages.text


@pytest.mark.parametrize("written", ["".join(map(chr, range(0xE01, 0xE3B))), "az\u0301\u0300\u0323"])
def test_a_vocabulary_that_lists_marks_keeps_its_order(written):
    assert recipe_for(None, vocabulary=written, stretch=1).vocabulary.tokens == written
    assert recipe_for(None, vocabulary=unicodedata.normalize("NFD", "aàá"), stretch=1).vocabulary.tokens == "aàá"


def test_empty_labels_and_lines_in_both_sets_get_a_warning(tmp_path, messages):
    train, valid = write_lines(tmp_path, ["a", "", "b"]), write_lines(tmp_path, ["ab", "b"], "valid.txt")
    Job(jtrain.get_config("ocr", TINY_OCR | {"data.train": train, "data.valid": valid}))
    assert f"1 labels are empty, the first at {train}:2" in messages.text
    assert "1 of the 2 lines of the valid split overlap with the training data" in messages.text
    assert f"See {valid}:2." in messages.text


def test_distinct_pngs_with_one_crc_are_told_apart(tmp_path, messages):
    # A PNG holds CRCs of its own, which cancel much of the file's CRC-32, so a thousand are enough for a collision.
    by_crc = collections.defaultdict(list)
    for pixels in np.random.default_rng(0).integers(0, 256, (1000, 32, 32), np.uint8):
        content = encode_png(Image.fromarray(pixels))
        by_crc[zlib.crc32(content)].append(content)
    first, second, *_ = max(by_crc.values(), key=len)
    for name, content in (("first", first), ("second", second)):
        (tmp_path / f"{name}.png").write_bytes(content)
        (tmp_path / f"{name}.txt").write_text(f"{name}.png\ta\n")
    (tmp_path / "both.txt").write_text("first.png\ta\nsecond.png\ta\n")

    assert len(recipe_for(tmp_path / "both.txt", valid_share=0.5).validation_data()["valid"]) == 1
    keys = {"data.train": tmp_path / "first.txt", "data.valid": tmp_path / "second.txt"}
    fingerprints = Job(jtrain.get_config("ocr", TINY_OCR | keys)).record().data
    assert "overlap" not in messages.text and fingerprints["train"] != fingerprints["valid"]


def test_paths_may_be_relative_to_a_root(tmp_path):
    moved = write_lines(tmp_path / "images").rename(tmp_path / "lines.txt")
    assert recipe_for(moved, root=tmp_path / "images").training_data().texts == LABELS


def test_held_out_lines_are_never_trained_on_even_as_copies(tmp_path):
    file = write_lines(tmp_path, [str(number % 20) for number in range(40)])
    recipe = recipe_for(file, valid_share=0.25)
    training, validation = recipe.training_data().texts, recipe.validation_data()["valid"].texts
    assert (len(training), len(validation)) == (30, 10)
    assert not set(training) & set(validation)


def test_lines_too_narrow_for_ctc_are_stretched_or_counted(tmp_path, messages):
    file = write_lines(tmp_path, ["abab" * 3, "abab" * 3, "aabb" * 4])
    for image in (tmp_path / "img").iterdir():
        Image.fromarray(255 * np.eye(32, dtype=np.uint8)).save(image)
    recipe = recipe_for(file, normalise=False)
    source = recipe.training_data()
    assert [int(source.example(index, None)["width"]) for index in range(3)] == [48] * 3
    assert "3 of 3 training lines have too few frames for CTC at their own width" in messages.text
    assert "1 of 3 training lines have too few frames for CTC, and are left out of its loss" in messages.text
    assert f"{file}:3" in messages.text


def test_vietocr_sees_vietocrs_widths_and_says_when_it_squeezes(tmp_path, messages):
    preprocessor = Preprocessor(recipe_for(None, "ocr_vietocr").settings)
    sizes = np.random.default_rng(0).integers(1, (2000, 200), (500, 2))
    expected = [min(max(math.ceil(int(32 * w / h) / 10) * 10, 32), 512) for w, h in sizes.tolist()]
    assert preprocessor.widths(sizes).tolist() == expected
    source = recipe_for(write_lines(tmp_path, ["a", "wide " * 12]), "ocr_vietocr").training_data()
    assert source.example(1, None)["image"].shape == (32, 512, 3)
    assert f"squeezed to 512 px, the first at {tmp_path}/lines.txt:2" in messages.text


def test_the_shipped_vocabulary_is_vietocrs():
    manifest = json.loads((Path(__file__).parents[2] / "parity/ocr_vgg_transformer/manifest.json").read_text("utf-8"))
    assert jtrain.get_config("ocr_vietocr").data.vocabulary == manifest["config"]["vocab"]


def test_prediction_widths_hold_the_line_and_are_few():
    widths = {width: prediction_width(width) for width in range(1, 4097)}
    assert all(width <= padded <= max(64, 1.5 * width) for width, padded in widths.items())
    assert len(set(widths.values())) == 13


def test_the_demo_validates_on_unseen_text_in_known_characters():
    data = OcrDataConfig()
    training, validation = DemoLines("train", data), DemoLines("valid", data)
    assert not set(training.texts) & set(validation.texts)
    characters = set("".join(training.texts))
    assert (
        set("".join(validation.texts)) | set("ệữđ7Q")
        <= characters
        <= set(jtrain.get_config("ocr_vietocr").data.vocabulary)
    )


def test_no_demo_glyph_is_clipped(monkeypatch):
    lines, overhangs = DemoLines("valid", OcrDataConfig(demo_examples=10_000)), []

    def measure(line, ink, corner, mask):
        overhangs.append(max(-min(corner), *(np.add(corner, mask.size) - line.size)))

    monkeypatch.setattr(Image.Image, "paste", measure)
    for row in range(len(lines.texts)):
        lines.image(row)
    assert len(overhangs) == len("".join(lines.texts)) and max(overhangs) <= 0


def unpack(real_data, name, folder):
    with tarfile.open(real_data / "ocr" / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / name / "train.txt", folder / name / "val.txt"


@pytest.mark.parametrize(("config", "shapes"), [("ocr", 1), pytest.param("ocr_vietocr", 8, marks=pytest.mark.slow)])
def test_real_receipts_load_whole_into_few_shapes(real_data, tmp_path, config, shapes):
    train, valid = unpack(real_data, "sroie_lines", tmp_path)
    recipe = recipe_for(train, config, valid=valid)
    source = recipe.training_data()
    assert (len(source), len(recipe.validation_data()["valid"])) == (10_802, 858)
    rows = np.arange(0, len(row_buckets(source)), 10)[:, None]
    batches = map(BatchReader(source, rows, range(1), seed=0), range(len(rows)))
    assert len({(batch["image"].shape, batch["targets"].shape) for batch in batches}) <= shapes


@pytest.mark.slow
def test_real_handwriting_is_stretched_to_fit_ctc(real_data, tmp_path, messages):
    source = recipe_for(unpack(real_data, "vnondb_lines", tmp_path)[0]).training_data()
    needed = np.array([len(text) + sum(a == b for a, b in itertools.pairwise(text)) for text in source.texts])
    assert (needed > source.preprocessor.widths(source.dataset.scan.sizes) // 4).mean() <= 0.011
    assert "of 5426 training lines have too few frames for CTC at their own width" in messages.text


def test_ctc_needs_a_frame_for_each_character_and_between_repeated_ones():
    rng = np.random.default_rng(0)
    labels = ["".join(rng.choice([*"ab\U0001d400"], length)) for length in rng.integers(0, 5, 300)]
    expected = [2 * len(label) - len([*itertools.groupby(label)]) for label in labels]
    assert _ctc_frames(labels).tolist() == expected
    assert _ctc_frames([]).tolist() == []
