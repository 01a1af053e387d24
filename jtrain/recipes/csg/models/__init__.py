"""The two networks, and the search that turns their predictions into a program."""
