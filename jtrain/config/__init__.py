"""From what a user writes (a name, a file, a run folder, flags) to a checked config."""
