"""The Text2Scene network, its parts, and decoding."""
