import random
import re

import numpy as np
import pytest

import jtrain
from jtrain.recipes.ocr.data.synthetic import random_text
from jtrain.recipes.ocr.evaluate import score_lines
from tests.support import recipe_for, write_lines


@pytest.fixture(scope="module")
def source():
    return recipe_for(None, degrade=True, random_text=0.5, rendered_lines=300).training_data()


def test_a_line_is_the_same_whenever_it_is_drawn_and_fits_its_planned_width(source):
    again = recipe_for(None, degrade=True, random_text=0.5, rendered_lines=300).training_data().dataset
    for row in range(299, 0, -3):
        line, (width, height) = source.dataset.image(row), source.dataset.scan.sizes[row]
        assert line.tobytes() == again.image(row).tobytes()
        assert line.width / line.height <= width / height


def test_some_lines_are_binarised_some_faded_and_some_small(source):
    lines = [np.asarray(source.dataset.draw(row)) for row in range(100)]
    assert 15 < sum(len(np.unique(line)) == 2 for line in lines) < 45
    assert sum(np.ptp(line) < 128 for line in lines) > 5
    assert min(map(len, lines)) < 20 < 50 < max(map(len, lines))


def test_degraded_lines_still_show_their_labels(source):
    rows = jtrain.load("latin_print").predict(map(source.dataset.draw, range(40)))
    assert score_lines(source.texts[:40], [row["text"] for row in rows])["cer"] < 0.08


def test_made_up_text_has_prices_dates_and_every_character():
    rng = random.Random(0)
    texts = [random_text.compose(["word"], "¶ñ~", 30, rng) for _ in range(500)]
    assert all(0 < len(text) <= 30 and text == " ".join(text.split()) for text in texts)
    for pattern in (r"\$\d+\.\d\d", r"\d\d/\d\d/\d{4}", r"\d:\d\d", r"[A-Z]\d+[A-Z]", "WORD", "Word", "¶", "ñ", "~"):
        assert any(re.search(pattern, text) for text in texts), pattern


def test_made_up_text_adds_what_few_labels_lack_but_keeps_to_their_case(tmp_path):
    labels = ["TOTAL 12.50", "CASH 20.00", "CHANGE 7.50"]
    texts = recipe_for(write_lines(tmp_path, labels), random_text=0.9, rendered_lines=300).training_data().texts
    assert set("QZ89%") <= set(joined := "".join(texts)) and joined == joined.upper()
