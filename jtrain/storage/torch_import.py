"""Reading PyTorch weight files, and converting their layers to the names and layouts of those in `jtrain.nn`."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from jtrain.errors import InputError, name_extra
from jtrain.storage.weights import Weights, read_safetensors

_STATE_KEYS = ("state_dict", "model_state", "model")


class TorchCheckpoint(NamedTuple):
    """What one PyTorch file holds."""

    tensors: Weights
    notes: dict[str, Any]
    """The rest of a checkpoint, such as its vocabulary."""


def read_pytorch(path: str) -> TorchCheckpoint:
    """Read a state dict, bare or inside a checkpoint, from a .safetensors file or one that `torch.save` wrote."""
    if not Path(path).is_file():
        raise InputError(f"{path}: there is no such file.")
    is_safetensors = path.endswith(".safetensors")
    tensors, notes = (read_safetensors(epath.Path(path)), {}) if is_safetensors else _load_with_torch(path)
    return TorchCheckpoint({name.removeprefix("module."): tensor for name, tensor in tensors.items()}, notes)


def _load_with_torch(path: str) -> tuple[Weights, dict[str, Any]]:
    try:
        import torch
    except ImportError:
        raise InputError(f"Reading {path} needs {name_extra('torch')}") from None
    try:
        with torch.serialization.safe_globals(_numpy_numbers()):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # The unpickler fails in as many ways as a file can be wrong.
        raise InputError(
            f"{path} cannot be read as PyTorch weights ({type(error).__name__}): it is damaged, or holds objects "
            "other than tensors, which jtrain never unpickles. Save model.state_dict() alone."
        ) from error

    def is_state(entry: Any) -> bool:
        return isinstance(entry, dict) and bool(entry) and all(map(torch.is_tensor, entry.values()))

    entries = content if isinstance(content, dict) else {}
    # A checkpoint of several networks has a NAME_state for each.
    keys = [key for key in _STATE_KEYS if key in entries][:1] or [key for key in entries if str(key).endswith("_state")]
    if not (states := [entries] if is_state(entries) else [entries[key] for key in keys if is_state(entries[key])]):
        raise InputError(f"{path} holds no state dict. Save model.state_dict(), bare or under the key 'state_dict'.")
    tensors = {name: tensor.detach().float().numpy() for state in states for name, tensor in state.items()}
    return tensors, {key: entry for key, entry in entries.items() if key not in keys and key not in tensors}


def _numpy_numbers() -> list[Any]:
    """List what is needed to unpickle a NumPy scalar, such as a checkpoint's metric, under NumPy 1 and 2."""
    rebuild = np.float64(0).__reduce__()[0]
    kinds = [type(np.dtype(name)) for name in ("float64", "float32", "int64", "int32", "bool")]
    return [rebuild, (rebuild, "numpy.core.multiarray.scalar"), np.dtype, *kinds]


class StateDictConverter:
    """Converts a state dict one layer at a time. In each method, `name` is PyTorch's prefix and `path` is our module's.

    A tensor that is missing or has the wrong rank is skipped, so that one later check can report every mismatch.
    """

    def __init__(self, tensors: Weights) -> None:
        self.rest = {name: x for name, x in tensors.items() if not name.endswith("num_batches_tracked")}
        self._moved: Weights = {}

    def result(self) -> Weights:
        """Return the moved tensors, and any others under their old names."""
        return self._moved | self.rest

    def move(self, name: str, path: str, axes: tuple[int, ...] | None = None) -> None:
        """Move one tensor to its full `path`, transposed by `axes` if they are given."""
        if name in self.rest and (axes is None or len(axes) == self.rest[name].ndim):
            self._moved[path] = self.rest.pop(name) if axes is None else self.rest.pop(name).transpose(axes)

    def dense(self, name: str, path: str) -> None:
        """Convert a linear layer, or a 1x1 convolution that is used as one."""
        if (weight := self.rest.get(f"{name}.weight")) is not None and weight.shape[2:] == (1, 1):
            self.rest[f"{name}.weight"] = weight[:, :, 0, 0]
        self.move(f"{name}.weight", f"params/{path}/kernel", (1, 0))
        self.move(f"{name}.bias", f"params/{path}/bias")

    def conv(self, name: str, path: str, fold: bool = False) -> None:
        """With `fold`, the kernel becomes 1x1, for an input whose windows are folded into its channels."""
        self.move(f"{name}.weight", kernel := f"params/{path}/kernel", (2, 3, 1, 0))
        self.move(f"{name}.bias", f"params/{path}/bias")
        if fold and kernel in self._moved:
            self._moved[kernel] = self._moved[kernel].reshape(1, 1, -1, self._moved[kernel].shape[-1])

    def norm(self, name: str, path: str) -> None:
        self.move(f"{name}.weight", f"params/{path}/scale")
        self.move(f"{name}.bias", f"params/{path}/bias")
        self.move(f"{name}.running_mean", f"batch_stats/{path}/mean")
        self.move(f"{name}.running_var", f"batch_stats/{path}/variance")

    def recurrent(self, name: str, path: str, layer: str = "l0") -> None:
        """Convert one layer and direction of a GRU or an LSTM."""
        for theirs, ours in (("ih", "input"), ("hh", "state")):
            self.move(f"{name}.weight_{theirs}_{layer}", f"params/{path}/{ours}_kernel", (1, 0))
            self.move(f"{name}.bias_{theirs}_{layer}", f"params/{path}/{ours}_bias")

    def bidirectional(self, name: str, path: str) -> None:
        self.recurrent(name, f"{path}/forward")
        self.recurrent(name, f"{path}/backward", "l0_reverse")

    def backbone(self, prefix: str = "") -> None:
        """Convert all remaining tensors as convolutions and BatchNorms, which keep their names."""
        for layer in {name.rpartition(".")[0] for name in self.rest}:
            (self.norm if f"{layer}.running_mean" in self.rest else self.conv)(layer, prefix + layer)

    def additive_attention(self, name: str, score: str, path: str, state_size: int) -> None:
        """PyTorch has one layer on the state and memory concatenated. We split it, to project the memory only once."""
        if (both := self.rest.get(f"{name}.weight")) is not None and both.ndim == 2:
            self._moved[f"params/{path}/query/kernel"] = both[:, :state_size].T
            self.rest[f"{name}.weight"] = both[:, state_size:]
        self.dense(name, f"{path}/key")
        if score in self.rest:
            self._moved[f"params/{path}/score/kernel"] = self.rest.pop(score).reshape(-1, 1)

    def transformer_layer(self, name: str, path: str, is_decoder: bool) -> None:
        self.attention(f"{name}.self_attn", f"{path}/self_attention")
        self.attention(f"{name}.multihead_attn", f"{path}/cross_attention")
        self.dense(f"{name}.linear1", f"{path}/feedforward/expand")
        self.dense(f"{name}.linear2", f"{path}/feedforward/contract")
        attentions = ["self_residual", "cross_residual"] if is_decoder else ["self_residual"]
        for number, branch in enumerate([*attentions, "feedforward/residual"], 1):
            self.norm(f"{name}.norm{number}", f"{path}/{branch}/norm")

    def attention(self, name: str, path: str) -> None:
        """PyTorch stacks the query, key and value projections in one tensor."""
        parts = "query", "key", "value"
        for kind in ("weight", "bias"):
            if (stacked := self.rest.pop(f"{name}.in_proj_{kind}", None)) is not None:
                thirds = np.array_split(np.atleast_1d(stacked), 3)
                self.rest |= {f"{name}.{part}.{kind}": rows for part, rows in zip(parts, thirds, strict=True)}
        for part in parts:
            self.dense(f"{name}.{part}", f"{path}/{part}")
        self.dense(f"{name}.out_proj", f"{path}/output")
