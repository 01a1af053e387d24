"""The functional core: recipe contract, state, steps, optimisers, the loop, checkpoints and devices."""
