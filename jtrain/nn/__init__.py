"""Layers, losses and decoders that recipes share."""
