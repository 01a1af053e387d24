"""Compatibility with PyTorch: its weight files and its layer names."""
