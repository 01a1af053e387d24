"""Import of 3DCSGNet's PyTorch checkpoints."""

from jtrain.contract.recipe import Weights
from jtrain.storage.torch_import import StateDictConverter

# The checkpoints hold each block a second time, and a norm that is never applied.
_UNUSED = ("_encoder.", "batchnorm_fc_1.")


def convert_csgnet(tensors: Weights, blocks: int) -> Weights:
    """Rename and transpose a state dict into the parameters of a `CsgNet` that has `blocks` convolutions."""
    converter = StateDictConverter({name: tensor for name, tensor in tensors.items() if not name.startswith(_UNUSED)})
    for index in range(blocks):
        converter.move(f"conv{index + 1}.weight", f"params/blocks_{index}/kernel", (2, 3, 4, 1, 0))
        converter.move(f"conv{index + 1}.bias", f"params/blocks_{index}/bias")
        converter.norm(f"b{index + 1}", f"blocks_{index}/norm")
    converter.move("dense_input_op.weight", "params/embed/embedding", (1, 0))
    converter.move("dense_input_op.bias", "params/embed_bias")
    converter.recurrent("rnn", "gru")
    converter.dense("dense_fc_1", "expand")
    converter.dense("dense_output", "output")
    return converter.result()
