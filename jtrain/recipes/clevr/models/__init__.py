"""The program generator, the execution engine and the baselines."""
