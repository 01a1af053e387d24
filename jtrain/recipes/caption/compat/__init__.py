"""Compatibility with AudioCaption, the PyTorch original."""
