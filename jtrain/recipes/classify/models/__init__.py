"""The classification network."""
