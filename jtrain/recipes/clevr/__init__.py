"""Visual question answering on CLEVR, with neural module networks or baselines."""
