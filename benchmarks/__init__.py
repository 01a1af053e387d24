"""jtrain beside its PyTorch originals, timed in turn in one run."""
