import numpy as np
import pytest
import safetensors.torch
import torch

from jtrain.errors import InputError
from jtrain.storage.torch_import import read_pytorch
from jtrain.storage.weights import move_rows


def test_rows_move_by_name_and_those_around_them_stay():
    trained = {"kernel": np.array([["before", "dog", "cat", "bird", "after"]]), "other": np.array(["kept"])}
    fresh = {"kernel": np.full((1, 6), "fresh!"), "other": np.array(["lost"])}
    moved = move_rows(trained, fresh, {"kernel": 1}, ["dog", "cat", "bird"], ["car", "dog", "cow", "cat"], first=1)
    assert moved["kernel"].tolist() == [["before", "fresh!", "dog", "fresh!", "cat", "after"]]
    assert moved["other"] == "kept" and (fresh["kernel"] == "fresh!").all()


@pytest.mark.parametrize(
    "kind", ["bfloat16", "float16", "float32", "float64", "bool", "int8", "int16", "int32", "int64", "uint8"]
)
def test_a_tensor_is_read_exactly_and_bfloat16_as_float32(kind, tmp_path):
    values = torch.randn(3, 5, generator=torch.Generator().manual_seed(0)) * 50
    tensors = {"matrix": values, "scalar": values[0, 0], "empty": values[:0]}
    tensors = {name: x.clone().to(getattr(torch, kind)) for name, x in tensors.items()}
    safetensors.torch.save_file(tensors, file := tmp_path / "model.safetensors")
    read = read_pytorch(str(file)).tensors
    for name, x in tensors.items():
        np.testing.assert_array_equal(read[name], (x.float() if kind == "bfloat16" else x).numpy(), strict=True)


def test_eight_bit_floats_are_refused_by_name(tmp_path):
    safetensors.torch.save_file({"fc": torch.ones(2).to(torch.float8_e4m3fn)}, file := tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"holds fc as F8_E4M3.*Save it as float32"):
        read_pytorch(str(file))
