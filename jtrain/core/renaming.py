"""PyTorch's layers under the names and layouts of those in `jtrain.nn`."""

import numpy as np

from jtrain.core.recipe import Weights


class Renamer:
    """Moves a state dict's tensors one layer at a time. `name` is PyTorch's prefix, and `path` our module's.

    A tensor that is absent or of the wrong rank is passed over, so that one later check can report all that is amiss.
    """

    def __init__(self, tensors: Weights) -> None:
        self.rest = {name: x for name, x in tensors.items() if not name.endswith("num_batches_tracked")}
        self._moved: Weights = {}

    def result(self) -> Weights:
        """Return the moved tensors, and any others under their old names."""
        return self._moved | self.rest

    def move(self, name: str, path: str, axes: tuple[int, ...] | None = None) -> None:
        if name in self.rest and (axes is None or len(axes) == self.rest[name].ndim):
            self._moved[path] = self.rest.pop(name) if axes is None else self.rest.pop(name).transpose(axes)

    def dense(self, name: str, path: str) -> None:
        """Take a linear layer, or a 1x1 convolution that serves as one."""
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
        for theirs, ours in (("ih", "input"), ("hh", "state")):
            self.move(f"{name}.weight_{theirs}_{layer}", f"params/{path}/{ours}_kernel", (1, 0))
            self.move(f"{name}.bias_{theirs}_{layer}", f"params/{path}/{ours}_bias")

    def both_ways(self, name: str, path: str) -> None:
        self.recurrent(name, f"{path}/forward")
        self.recurrent(name, f"{path}/backward", "l0_reverse")

    def backbone(self, prefix: str = "") -> None:
        """Take all that is left as convolutions and BatchNorms, which keep their names."""
        for layer in {name.rpartition(".")[0] for name in self.rest}:
            (self.norm if f"{layer}.running_mean" in self.rest else self.conv)(layer, prefix + layer)

    def additive_attention(self, name: str, score: str, path: str, state_size: int) -> None:
        """One layer reads the state and the memory side by side. Ours are two: the memory's runs only once."""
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
        for number, branch in enumerate(["self_residual", *["cross_residual"] * is_decoder, "feedforward/residual"], 1):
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
