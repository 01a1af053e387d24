import itertools
import threading

import numpy as np
from PIL import Image

import jtrain
from jtrain.evaluation.image_inputs import open_image
from jtrain.threads import starmap_in_threads


def test_calls_run_together_and_their_results_keep_their_order():
    second_is_done = threading.Event()

    def call(number):
        if number == 0:
            assert second_is_done.wait(60)
        second_is_done.set()
        return number

    assert list(starmap_in_threads(call, zip(range(20)), threads=2)) == list(range(20))


def test_few_calls_are_taken_ahead():
    numbers = itertools.count()
    results = starmap_in_threads(abs, zip(numbers), threads=3)
    assert next(results) == 0 and next(numbers) == 6


def test_threads_predict_the_same_rows():
    def prepare(row, number):
        if number % 7 == 3:
            raise jtrain.BadInputError("is unlucky")
        return jtrain.Request({"x": np.int32(number)}, lambda output: {"y": int(output["x"]) ** 2})

    rows = jtrain.predict_in_order(enumerate(range(50)), prepare, lambda examples, _: examples, 8, in_threads=True)
    assert list(rows) == [{"input": x} | ({"error": "is unlucky"} if x % 7 == 3 else {"y": x**2}) for x in range(50)]


def test_threads_may_be_given_one_image_that_is_not_loaded_yet(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (600, 600, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "noise.png")
    for opened in starmap_in_threads(open_image, [(Image.open(tmp_path / "noise.png"),)] * 8, threads=4):
        np.testing.assert_array_equal(opened, pixels)
