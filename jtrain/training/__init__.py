"""Training. `train` sets up a run, `job` builds what it needs, `loop` runs it, and `steps` has `train_step`."""
