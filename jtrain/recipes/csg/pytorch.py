"""3DCSGNet's weights under our names."""

from jtrain.core.recipe import Weights
from jtrain.core.renaming import Renamer

# The checkpoints hold each block a second time, and a norm that is never applied.
_UNUSED = ("_encoder.", "batchnorm_fc_1.")


def convert_csgnet(tensors: Weights, blocks: int) -> Weights:
    renamer = Renamer({name: tensor for name, tensor in tensors.items() if not name.startswith(_UNUSED)})
    for index in range(blocks):
        renamer.move(f"conv{index + 1}.weight", f"params/blocks_{index}/kernel", (2, 3, 4, 1, 0))
        renamer.move(f"conv{index + 1}.bias", f"params/blocks_{index}/bias")
        renamer.norm(f"b{index + 1}", f"blocks_{index}/norm")
    renamer.move("dense_input_op.weight", "params/embed/embedding", (1, 0))
    renamer.move("dense_input_op.bias", "params/embed_bias")
    renamer.recurrent("rnn", "gru")
    renamer.dense("dense_fc_1", "expand")
    renamer.dense("dense_output", "output")
    return renamer.result()
