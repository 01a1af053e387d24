"""OCR tokens: their file, their BiLSTM, and a model that answers from them."""

import json
import shutil

import jax
import numpy as np
import pytest
import torch
from PIL import Image

import jtrain
from jtrain.errors import InputError
from jtrain.recipes.clevr.config import TokensConfig
from jtrain.recipes.clevr.data import demo
from jtrain.recipes.clevr.data.letters import Letters, read_letters
from jtrain.recipes.clevr.models.letter_encoder import EncodedLetters, LetterEncoder
from tests.recipes.clevr.support import assert_near, recipe_for, save, tiny, write_release
from tests.support import latest_weights


def token(body, x, y):
    return {"body": body, "pixel_coords": [x, y]}


def test_tokens_are_sorted_as_numbers_and_padded(tmp_path):
    listed = [[token("C", "0.5", "5e-2"), token("b", 0.9, 0.25), token("a", 0.1, 0.25)], []]
    (tmp_path / "tokens.json").write_text(json.dumps({"tokens": listed}))
    letters = read_letters(str(tmp_path / "tokens.json"))
    assert letters.ids.tolist() == [[3, 1, 2], [0, 0, 0]]
    assert_near(letters.places[0], [[0.5, 0.05], [0.1, 0.25], [0.9, 0.25]])


@pytest.mark.parametrize(
    ("tokens", "cause"),
    [
        ([token("ab", 0, 0)], "one letter"),
        ([token("a", 240, 160)], "shares of the width"),
        ([{"body": "a"}], "are written as"),
        (token("a", 0, 0), "are written as"),
        ([token("a", 0, 0)] * 201, "The limit is 200"),
    ],
)
def test_bad_tokens_are_named(tokens, cause):
    with pytest.raises(InputError, match=f"file, image 1.*{cause}"):
        Letters.of([[], tokens], "file")


def test_shuffling_leaves_no_image_its_own():
    ids = Letters(np.arange(9)[:, None], np.zeros((9, 1, 2))).shuffled().ids[:, 0]
    assert sorted(ids) == [*range(9)] and (ids != np.arange(9)).all()


def test_a_padded_batch_is_read_as_pytorchs_bilstm_reads_each_row():
    ids, places = (
        np.array([[3, 1, 26, 9], [5, 2, 0, 0], [0, 0, 0, 0]]),
        np.random.default_rng(0).random((3, 4, 2), np.float32),
    )
    encoder, lstm = (
        LetterEncoder(TokensConfig(hidden=6, channels=5), np.float32),
        torch.nn.LSTM(28, 6, bidirectional=True).requires_grad_(False),
    )
    encoded, variables = jax.jit(encoder.init_with_output)(jax.random.key(0), {"letters": ids, "places": places})
    weights = variables["params"]
    for direction, suffix in (("forward", "l0"), ("backward", "l0_reverse")):
        for name, array in weights[direction].items():
            side, kind = name.replace("kernel", "weight").split("_")
            getattr(lstm, f"{kind}_{'ih' if side == 'input' else 'hh'}_{suffix}").copy_(torch.tensor(np.array(array).T))
    for row, count in enumerate((4, 2)):
        outputs, (last, _) = lstm(torch.tensor(np.float32(np.c_[np.eye(26)[ids[row] - 1], places[row]][:count])))
        assert_near(encoded.final_state[row], last.numpy().ravel())
        projected = outputs.numpy() @ weights["projection"]["kernel"]
        assert_near(encoded.vectors[row, :count], jax.nn.standardize(projected, epsilon=1e-6))
    assert not encoded.final_state[2].any() and not encoded.to_feature_map(3, 3)[2].any()


def test_a_letter_is_laid_on_its_own_cell_and_not_far_off():
    places = np.float32([[[0.15, 0.9], [0.85, 0.1], [0.5, 0.5]]])
    laid = np.array(
        EncodedLetters(np.eye(3, dtype=np.float32)[None], np.array([[4, 7, 0]]), places, None).to_feature_map(5, 10)[0]
    )
    np.testing.assert_allclose([laid[4, 1], laid[0, 8], laid[2, 5]], np.diag([1, 1, 0]), atol=0.01)


def test_built_in_letters_lie_on_objects():
    letters, labels = demo.DemoData("valid", 20).letters(), demo.DemoData("valid", 20).labels((64, 80))
    images, slots = np.nonzero(letters.ids)
    x, y = (letters.places[images, slots] * [80, 64]).astype(int).T
    assert (labels[images, y, x] >= 0).all() and len(images) == demo.DemoData("valid", 20).scenes.present.sum()


@pytest.mark.parametrize("changed", [token("b", 0.5, 0.5), token("a", 0.5, 0.6)])
def test_the_letters_and_their_positions_are_in_the_fingerprint(tmp_path, changed):
    file, tokens, fingerprints = write_release(tmp_path)[0], tmp_path / "tokens.json", []
    for last in (token("a", 0.5, 0.5), token("a", 0.5, 0.5), changed):
        tokens.write_text(json.dumps({"tokens": [[], [], [], [last]]}))
        fingerprints.append(recipe_for("text", file, data__tokens=tokens).training_data().fingerprint())
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


def test_the_test_split_has_tokens_of_its_own(tmp_path):
    file = write_release(tmp_path)[0]
    keys = {"data.test": shutil.copy(file, file.with_name("other_train.json")), "data.tokens": tmp_path / "tokens.json"}
    with pytest.raises(InputError, match=r"Name them in data\.test_tokens"):
        recipe_for("text", file, **keys).test_data()
    (tmp_path / "own.json").write_text(json.dumps({"tokens": [[token("c", 0, 0)]] * 4}))
    source = recipe_for("text", file, data__test_tokens=tmp_path / "own.json", **keys).test_data()
    assert source.example(0, None)["letters"].tolist() == [3]


@pytest.mark.slow
def test_answers_come_from_the_tokens(tmp_path):
    """The images and the question are all the same. The tower, too, must be reached by the gradient."""
    program = [{"function": "scene", "inputs": []}, {"function": "query_text", "inputs": [0]}]
    picture = Image.fromarray(demo.DemoData("valid", 1).images((16, 24))[0])
    records = [
        {"question": "What letter?", "program": program, "answer": x, "image_index": i} for i, x in enumerate("abcd")
    ]
    listed = [[token(letter, 0.2 * index + 0.2, 0.5)] for index, letter in enumerate("abcd")]
    for index in range(4):
        picture.save(tmp_path / f"scene_{index}.png")
    (tmp_path / "tokens.json").write_text(json.dumps({"tokens": listed}))
    file = save(tmp_path / "questions.json", records)
    keys = {"data.train": file, "data.valid": file, "data.images": tmp_path, "data.tokens": tmp_path / "tokens.json"}
    keys |= {"model.pixels.tower": True, "model.pixels.channels": [8, 8, 8], "optimizer.weight_decay": 0}
    folder = tmp_path.with_name("text_run")
    scores = jtrain.train(tiny("text", steps=120, **keys), folder).evaluate()
    assert (scores["accuracy"], scores["letter_accuracy"]) == (1, 1) and scores["location_error"] < 0.05
    assert jtrain.load(folder, overrides={"data.shuffle_tokens": True}).evaluate()["accuracy"] == 0
    scales = [x for path, x in latest_weights(folder).items() if "/eye/" in path and path.endswith("scale")]
    assert len(scales) == 7 and all((x != 1).any() for x in scales)

    asked = {"predict.tokens": tmp_path / "tokens.json", "predict.question": "What letter?", "predict.images": tmp_path}
    run = jtrain.load(folder, overrides=asked)
    printed = run.predict([tmp_path / "scene_2.png", {"image": picture, "tokens": listed[1]}, file])
    assert "".join(row["answer"] for row in printed) == "cbabcd"
    with pytest.raises(InputError, match="must end in the index"):
        run.predict(picture)
