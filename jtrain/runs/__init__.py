"""The run folder: its config, logs and report."""
