"""The captioning network, its encoders and decoders, and the ways to decode with it."""
