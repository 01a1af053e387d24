"""Turning a model's scores into token sequences: `autoregressive` search and sampling, and `ctc`."""
