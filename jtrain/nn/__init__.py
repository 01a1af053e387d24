"""Neural network parts that the recipes share. Nothing here knows about configs, data sets or the training loop.

- `layers`: Flax modules, from one convolution to ResNet and BERT.
- `decoding`: greedy search, beam search, sampling and CTC.
- `cpu_kernels`: the faster convolutions and custom gradients that the layers call.
- `losses` and `collectives`: label smoothing, and what devices exchange.

The shapes in signatures use `b` for the batch, `h` and `w` for height and width, `c` for channels, `s` and `t` for
source and target positions, `d` for features and `v` for the vocabulary. Masks are True at real data, False at padding.
"""
