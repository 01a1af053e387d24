"""Flax layers and backbones. They compute what PyTorch's layers do, so that weights trained there can be imported.

Images are channels-last. Attribute names and `name=` arguments become parameter paths in checkpoints, so renaming one
breaks stored runs. Code that exists only to be fast on a CPU belongs in `jtrain.nn.cpu_kernels`.
"""
