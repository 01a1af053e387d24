import json
import re
import shutil
import string
from unittest import mock

import jax
import numpy as np
import pytest
from PIL import Image, ImageOps

import jtrain
from jtrain.config.loading import resolve_config
from jtrain.contract import checks
from jtrain.main import main
from jtrain.recipes.ocr.config import OcrDataConfig
from jtrain.recipes.ocr.data.synthetic import degraded
from jtrain.recipes.ocr.data.synthetic.degraded import DegradedLines
from jtrain.recipes.ocr.data.synthetic.fonts import built_in_paths, open_fonts
from jtrain.recipes.ocr.evaluate import score_lines
from jtrain.recipes.ocr.models.screen import Kind
from jtrain.recipes.ocr.pretraining import build, specimens
from jtrain.storage import pretrained
from jtrain.storage.weights import by_path
from jtrain.training.job import Job
from tests.support import draw_line, recipe_for, rows, write_lines

FOLDER = pretrained.FOLDER / "latin_print"
TEXTS = ["Total: €12.50 (paid)", "Déjà vu, Größe, año", "Việt Nam đất nước"]


@pytest.fixture(scope="module")
def reader():
    return jtrain.load("latin_print")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """Work outside the checkout, and see that the package's folder is left alone."""
    monkeypatch.chdir(tmp_path)
    before = {file: file.stat().st_mtime_ns for file in FOLDER.iterdir()}
    yield
    assert {file: file.stat().st_mtime_ns for file in FOLDER.iterdir()} == before


def test_it_is_small_names_no_path_and_has_the_alphabet():
    assert sum(file.stat().st_size for file in FOLDER.iterdir()) <= 8_000_000
    assert "/" not in (FOLDER / "config.json").read_text("utf-8")
    letters = "àâäåæçèéêëìíîïñòóôõöøœùúûüýÿăđĩũơưạảấầẩẫậắằẳẵặẹẻẽếềểễệỉịọỏốồổỗộớờởỡợụủứừửữựỳỵỷỹ"
    letters += "ąćęłńśźż čďěňřšťůž ĺľŕ őű șț āēģīķļņū ėįų ğış ċġħ ŵŷ ðþ ŋŧ"
    wanted = {*string.printable[:95], *letters, *letters.upper(), *"İß“”‘’«»–—€£§°©"}
    assert wanted <= set(json.loads((FOLDER / "vocabulary.json").read_bytes()))


def test_it_reads_lines_whatever_their_margins_and_polarity(reader):
    lines = [*map(draw_line, TEXTS)]
    changed = [*lines, *map(ImageOps.invert, lines), *(ImageOps.expand(line, 16, 255) for line in lines)]
    assert [row["text"] for row in reader.predict(changed)] == TEXTS * 3
    assert {x.dtype for x in reader.weights().values()} == {np.dtype(np.float32)}


@pytest.mark.parametrize(
    "text",
    [
        "Zażółć gęślą jaźń",
        "Příliš žluťoučký kůň úpěl",
        "İstanbul'da yağmur ışığı",
        "Árvíztűrő tükörfúrógép",
        "Ačiū, labą dieną, mėnulis",
        "Rīgā šķērsām ņem ļoti",
    ],
)
def test_it_reads_europes_latin_alphabets_with_no_warning(reader, text):
    (row,) = reader.predict(draw_line(text))
    assert row["text"] == text and "warning" not in row


def test_it_reads_scanned_books(reader, real_data):
    files = sorted((real_data / "ocr/uw3").glob("*.bin.png"))
    labels = [file.with_suffix("").with_suffix(".gt.txt").read_text().strip() for file in files]
    assert score_lines(labels, [row["text"] for row in reader.predict(map(Image.open, files))])["cer"] <= 0.02


def test_its_name_works_in_the_commands(tmp_path, capsys):
    file = write_lines(tmp_path, TEXTS)
    assert main(["predict", "latin_print", "img/lines0.png", "--checkpoint", "best"]) == 0
    assert json.loads(capsys.readouterr().out)["text"] == TEXTS[0]
    assert main(["eval", "latin_print", f"--config.data.valid={file}"]) == 0
    assert json.loads(capsys.readouterr().out)["cer"] == 0
    assert main(["show", "--config=latin_print"]) == 0


@pytest.mark.slow
def test_it_can_be_exported_under_its_own_name(reader, tmp_path):
    assert main(["export", "latin_print", "latin_print"]) == 0
    assert (tmp_path / "latin_print/model.onnx").exists()
    assert jtrain.load(tmp_path / "latin_print").predict(draw_line(TEXTS[0])) == reader.predict(draw_line(TEXTS[0]))


def test_a_users_own_run_of_that_name_comes_first(ocr_run, tmp_path):
    shutil.copytree(ocr_run[0], tmp_path / "latin_print")
    assert jtrain.load("latin_print").step is not None
    assert jtrain.get_config("ocr", {"init_from": "latin_print"}).init_from == str(tmp_path / "latin_print")


def test_the_length_of_fine_tuning_follows_the_data(tmp_path):
    def steps(count, distinct, **keys):
        image = (file := write_lines(tmp_path, ["00000 is the number of this line"])).read_text().split("\t")[0]
        file.write_text("".join(f"{image}\t{row % distinct:05} is the number of this line\n" for row in range(count)))
        keys |= {"data.train": file, "data.valid_share": 0, "data.rendered_lines": 40}
        return Job(jtrain.get_config("ocr_finetune", keys)).steps

    assert 2 * steps(1000, 4) < steps(1000, 1000) and steps(4, 4, steps=7) == 7
    assert recipe_for(None, "ocr_finetune").config.init_from == "latin_print"


def test_rendered_lines_keep_the_readers_letters_in_the_labels_case_and_survive_a_resume(reader, tmp_path):
    file = write_lines(tmp_path, ["TOTAL 12", "CASH Ж", "TAX Ω", "PAID Ю"])
    config = resolve_config("ocr_finetune", {"data.train": file, "data.rendered_lines": 600})
    first = config.create_recipe(None, reader._recipe.assets)
    texts = first.training_data().texts
    assert len({*"".join(texts)} & {*"ÀÉÔÜÑẾỮẶÇØĐỢ"}) > 6 and not any(map(str.islower, "".join(texts)))
    assert config.create_recipe(first.assets).training_data().texts == texts


def test_labels_in_capitals_get_rendered_lines_that_are_printed_with_small_letters(reader, tmp_path):
    def share_of_small_letters(labels):
        keys = {"data.train": write_lines(tmp_path, labels), "data.rendered_lines": 16, "data.random_text": 0}
        recipe = resolve_config("ocr_finetune", keys | {"data.valid_share": 0}).create_recipe(
            None, reader._recipe.assets
        )
        lines = recipe.training_data().dataset.parts[-1]
        texts = [row["text"] for row in reader.predict(map(lines.draw, range(16)))]
        assert all(label.isupper() for label in lines.texts if "AND" in label)
        return np.mean(["and" in text or "And" in text for text in texts])

    assert 0.2 < share_of_small_letters(["BREAD AND BUTTER", "THERE AND BACK"]) < 0.8
    assert share_of_small_letters(["BREAD AND BUTTER", "there"]) == 0


def test_one_label_in_two_cases_of_print_is_two_images_to_the_cache():
    drawable = [("A", open_fonts(built_in_paths(False))[:1])]
    lines = [DegradedLines(drawable, 1, "train", OcrDataConfig()) for _ in range(2)]
    with mock.patch.object(degraded, "_choose_case", lambda text, *_: text.lower()):
        lines.append(DegradedLines(drawable, 1, "train", OcrDataConfig(), any_case=True))
    first, again, small = (int(x.scan.digests[0]) for x in lines)
    assert first == again != small


@pytest.mark.slow
def test_a_run_that_began_from_another_version_of_it_opens_and_resumes(tmp_path, monkeypatch):
    earlier = shutil.copytree(FOLDER, tmp_path / "pretrained/latin_print")
    letters = json.loads((FOLDER / "vocabulary.json").read_bytes())
    swapped = [{"T": "X", "X": "T"}.get(letter, letter) for letter in letters]
    (earlier / "vocabulary.json").write_text(json.dumps(swapped))
    file = write_lines(tmp_path, ["Xotal 12", "Xax 3"])
    keys = {"data.train": file, "data.valid_share": 0, "batch_size": 2, "data.rendered_lines": 4}
    with monkeypatch.context() as patch:
        patch.setattr(pretrained, "FOLDER", earlier.parent)
        jtrain.train(jtrain.get_config("ocr_finetune", keys | {"steps": 1}), "run")
    run = jtrain.train(jtrain.get_config("ocr_finetune", keys | {"steps": 2}), "run")
    assert run.step == 2 and run.assets["vocabulary"] == swapped
    assert run.predict(draw_line("Total 12"))[0]["text"] == "Xotal 12"


@pytest.mark.slow
def test_a_run_that_went_on_from_it_can_be_shipped_in_its_place(tmp_path):
    keys = {"data.train": write_lines(tmp_path, TEXTS), "steps": 1, "batch_size": 2, "data.rendered_lines": 4}
    jtrain.train(jtrain.get_config("ocr_finetune", keys), "run")
    (tmp_path / "fonts").mkdir()
    lines = [specimens.Specimen(draw_line(text), Kind.READABLE, text) for text in TEXTS]
    with mock.patch.object(specimens, "render", return_value=lines):
        build.write_for_shipping("run", str(tmp_path), "shipped")
    assert jtrain.load("shipped").predict(draw_line(TEXTS[0]))[0]["text"] == TEXTS[0]


@pytest.mark.slow
def test_fine_tuning_learns_a_new_character_and_prints_the_gain(tmp_path, messages):
    file = write_lines(tmp_path, [f"{word} Ж {number}" for number, word in enumerate(["Gate", "Row", "Seat", "Car"])])
    keys = {"data.train": file, "data.valid": file, "steps": 80, "batch_size": 8, "data.rendered_lines": 300}
    run = jtrain.train(jtrain.get_config("ocr_finetune", keys), "run")
    assert [row["text"] for row in run.predict(map(draw_line, ["Door Ж 7", TEXTS[0]]))] == ["Door Ж 7", TEXTS[0]]
    before, after = re.search(r"cer was ([\d.]+) before training, and is now ([\d.]+)\.", messages.text).groups()
    assert float(before) == pytest.approx(rows(tmp_path / "run", "valid")[0]["cer"], rel=1e-3) and float(after) == 0


def test_the_stored_weights_are_those_that_the_model_makes(reader):
    """Opening the model trusts this."""
    traced = checks.abstract_model(reader.recipe)
    stored = jax.eval_shape(lambda: reader.variables)
    shapes = [{path: (x.shape, x.dtype) for path, x in by_path(tree).items()} for tree in (traced.shapes, stored)]
    assert shapes[0] == shapes[1]
    assert not any(axes for annotation in traced.annotations.values() for axes in annotation.split)
