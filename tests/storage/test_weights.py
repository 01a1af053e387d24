import numpy as np

from jtrain.storage.weights import move_rows


def test_rows_move_by_name_and_those_around_them_stay():
    trained = {"kernel": np.array([["before", "dog", "cat", "bird", "after"]]), "other": np.array(["kept"])}
    fresh = {"kernel": np.full((1, 6), "fresh!"), "other": np.array(["lost"])}
    moved = move_rows(trained, fresh, {"kernel": 1}, ["dog", "cat", "bird"], ["car", "dog", "cow", "cat"], first=1)
    assert moved["kernel"].tolist() == [["before", "fresh!", "dog", "fresh!", "cat", "after"]]
    assert moved["other"] == "kept" and (fresh["kernel"] == "fresh!").all()
