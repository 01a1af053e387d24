"""The config schema: every key with its type, default, range and meaning, and when it may change."""
