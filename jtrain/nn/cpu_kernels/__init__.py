"""Replacements for the operations that XLA runs slowly on a CPU, as pure functions with custom gradients.

Each equals the plain operation up to rounding, so a layer can be understood without reading this package. The
convolutions fall back to XLA's on a GPU or TPU. The pooling gradient is used on every platform.

`conv2d`, `conv3d`, `depthwise`, `linear`, `max_pool` and `lstm` are the entry points. `winograd`, `winograd_rows` and
`chunks` support them, and `gradients` attaches a custom gradient so that forward mode still works. Nothing here imports
a layer.
"""
