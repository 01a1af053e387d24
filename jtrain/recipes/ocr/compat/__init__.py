"""Exchange with other tools: VietOCR's configs and weights in, `jax.export` and ONNX programs out."""
