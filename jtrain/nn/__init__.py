"""Layers, decoding, losses and collectives, for the built-in recipes and for yours. docs/layers.md lists them.

The names in `__all__` are public, and the submodules are private. Nothing here knows about configs, data sets or the
training loop.

The shapes in signatures use `b` for the batch, `h` and `w` for height and width, `c` for channels, `s` and `t` for
source and target positions, `d` for features and `v` for the vocabulary. Masks are True at real data, False at padding.

>>> jtrain.nn.length_mask(np.array([1, 2]), 2).tolist()
[[True, False], [True, True]]
"""

from typing import TYPE_CHECKING

from jtrain.lazy_names import lazy_names

if TYPE_CHECKING:
    from jtrain.nn.collectives import device_count, device_index, gather_rows, row_keys, sum_over_devices
    from jtrain.nn.decoding.autoregressive import Decoded, Sampled, beam_search, greedy, sample, shift_right, tile_beams
    from jtrain.nn.decoding.ctc import ctc_decode, ctc_loss
    from jtrain.nn.decoding.ensembles import log_mean, mean_decoder, mean_logits
    from jtrain.nn.layers.backbones import Densenet121, Resnet
    from jtrain.nn.layers.conv import Conv, DepthwiseConv
    from jtrain.nn.layers.convnext import Convnext
    from jtrain.nn.layers.dropout import Dropout
    from jtrain.nn.layers.norm import BatchNorm
    from jtrain.nn.layers.pooling import pool
    from jtrain.nn.layers.recurrent import AdditiveAttention, Gru, Lstm, bidirectional
    from jtrain.nn.layers.transformer import Decoder, Encoder, TransformerSpec, add_position_encoding
    from jtrain.nn.layers.vgg import Vgg, length_mask
    from jtrain.nn.layers.vit import Vit
    from jtrain.nn.losses import smoothed_cross_entropy

__all__ = [
    "AdditiveAttention",
    "BatchNorm",
    "Conv",
    "Convnext",
    "Decoded",
    "Decoder",
    "Densenet121",
    "DepthwiseConv",
    "Dropout",
    "Encoder",
    "Gru",
    "Lstm",
    "Resnet",
    "Sampled",
    "TransformerSpec",
    "Vgg",
    "Vit",
    "add_position_encoding",
    "beam_search",
    "bidirectional",
    "ctc_decode",
    "ctc_loss",
    "device_count",
    "device_index",
    "gather_rows",
    "greedy",
    "length_mask",
    "log_mean",
    "mean_decoder",
    "mean_logits",
    "pool",
    "row_keys",
    "sample",
    "shift_right",
    "smoothed_cross_entropy",
    "sum_over_devices",
    "tile_beams",
]

__getattr__, __dir__ = lazy_names(__name__)
