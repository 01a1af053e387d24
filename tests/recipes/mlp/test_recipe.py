import jax
import numpy as np
import pytest
import torch

import jtrain
from jtrain.core.job import Job
from jtrain.core.steps import train_step
from jtrain.recipes.mlp.recipe import MlpRecipe

POINTS = np.random.default_rng(0).normal((1500, -3), (400, 0.5), (60, 2)).round(2)
CLEAN = "mass,depth,kind\n" + "".join(f"{a},{b},{int(a > 1500)}\n" for a, b in POINTS)


def config_for(file, content=None, **keys):
    if content is not None:
        file.write_bytes(content.encode())
    return jtrain.get_config("fizzbuzz", {"data.train": file, "model.hidden": [8], "epochs": 200} | keys)


def test_xor_is_learnt(tmp_path):
    run = jtrain.train("xor", tmp_path)
    assert run.evaluate()["accuracy"] == 1
    rows = run.predict(["0,0", "0,1", [1, 0], np.ones(2), "0,1,1", "x"])
    assert [row.get("class") for row in rows] == ["equal", "different", "different", "equal", None, None]


def test_fizzbuzz_is_scored_on_numbers_that_training_never_sees():
    recipe = MlpRecipe(jtrain.get_config("fizzbuzz"))
    for rows, numbers in (
        (recipe.training_data(), range(101, 1024)),
        (recipe.validation_data()["valid"], range(1, 101)),
    ):
        assert (rows.x @ 2 ** np.arange(10)).tolist() == list(numbers)
        expected = ["fizz" * (n % 3 == 0) + "buzz" * (n % 5 == 0) or "number" for n in numbers]
        assert [recipe.columns.classes[index] for index in rows.y.argmax(1)] == expected


@pytest.mark.parametrize("batching", [{}, {"batch_size": 8, "optimizer.accumulate": 4}])
def test_an_update_is_sgd_on_the_summed_squared_error(batching):
    job = Job(jtrain.get_config("fizzbuzz", batching))
    state, batch = job.first_state(), job.reader()(0)
    batch["mask"][20:] = False
    theirs = jax.tree.map(lambda x: torch.tensor(np.array(x), requires_grad=True), state.params)
    first, second = theirs["Dense_0"], theirs["Dense_1"]
    y = torch.tanh(torch.tensor(batch["x"][:20]) @ first["kernel"] + first["bias"]) @ second["kernel"] + second["bias"]
    (y - torch.tensor(batch["y"][:20])).square().sum().backward()
    ours = jax.jit(train_step)(state, batch)[0].params
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, (b - 0.001 * b.grad).detach(), atol=1e-5), ours, theirs)


def test_a_users_table_is_classified_and_predicted_by_column_name(tmp_path):
    run = jtrain.train(config_for(tmp_path / "table.csv", CLEAN), tmp_path / "run")
    assert run.evaluate()["count"] == 6
    (tmp_path / "new.csv").write_text("Depth,mass\n-3,900\n-3,heavy\n-3,2100\n")
    rows = jtrain.load(tmp_path / "run").predict(tmp_path / "new.csv")
    assert [row.get("class") for row in rows] == ["0", None, "1"] and "'heavy' in column mass" in rows[1]["error"]


def test_regression_answers_in_the_targets_own_units(tmp_path):
    keys = {"data.target": "mass", "data.regression": True, "data.ignore": ["kind"]}
    content = "depth,mass,kind\n" + "".join(f"{b},{5000 + 100 * b},x\n" for _, b in POINTS)
    run = jtrain.train(config_for(tmp_path / "table.csv", content, **keys), tmp_path / "run")
    assert run.predict("-2.8")[0]["value"] == pytest.approx(4720, abs=10)


def test_a_target_is_found_by_its_number_in_a_table_without_a_header(tmp_path):
    config = config_for(tmp_path / "table.csv", "1000,1,5\n1020,3,7\n", **{"data.target": "1", "data.regression": True})
    assert MlpRecipe(config).columns.mean == [2, 6, 1010]


FORMS = {
    "no header": lambda text: text.partition("\n")[2],
    "excel": lambda text: "\ufeff" + text.replace("\n", ",\r\n") + ",,,\r\n",
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "title": lambda text: "Measured in 2020,,\n\n" + text,
    "classes as floats": lambda text: text.replace(",1\n", ",1.0\n"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_as_people_save_it_reads_as_the_clean_one(tmp_path, form):
    clean, saved = (
        MlpRecipe(config_for(tmp_path / name, content)).training_data()
        for name, content in (("clean.csv", CLEAN), ("saved.csv", FORMS[form](CLEAN)))
    )
    assert saved.fingerprint() == clean.fingerprint()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('a,b\n1,0\n"1,234",1\n', ":3: it has '1,234' in column a"),
        ("a;b\n1,5;0\n1.234;1\n", ":3: it has '1.234' in column a"),
        ("a,b\n1,0\n,1\nnan,1\n", "(?s):3: it has ''.*:4: it has 'nan'"),
        ("a,b\n1,0\n1,5,1\n", ":3: it has 3 cells"),
        ("a,b\n1,0\n2,\n", ":3: it has no b"),
        ("a,b\n" + "".join(f"1,{n}.5\n" for n in range(30)), "data.regression=True"),
        ("0,1,kind\n" + "3,4,x\n5,6,y\n" * 3, ":1: this row may be a header"),
        ("a,b,kind\nNA,?,x\n1,2,y\n", ":2: it has 'NA'"),
        ("a,b\n", "no row of numbers"),
    ],
)
def test_an_unclear_table_is_refused_by_line(tmp_path, content, message):
    with pytest.raises(jtrain.InputError, match=message):
        MlpRecipe(config_for(tmp_path / "table.csv", content)).training_data()
