"""The validation scores that jtrain and each original are given, in place of a model's."""

INTERVAL = 2
"""The updates from one evaluation to the next. An epoch has as many."""

# A rise with dips, eleven evaluations with no new best, a new best, and a decline.
SCORES = [0.10, 0.30, 0.25, 0.40, 0.38, 0.50, 0.41, 0.42, 0.43, 0.36, 0.44, 0.45, 0.46, 0.47, 0.48, 0.49, 0.37]
SCORES += [0.60, 0.55, 0.58, 0.53, 0.52, 0.51, 0.20]
# Two worse in a row twice, which stops nobody, and then three.
LOSSES = [9.0, 8.0, 8.5, 8.4, 7.0, 6.9, 6.8, 6.7, 6.75, 6.72, 6.6, 6.5, 6.4, 6.3, 6.2, 6.1, 6.0, 5.9, 5.95, 6.05, 5.92]
LOSSES += [5.0, 4.0, 3.0]
STEPS = INTERVAL * len(SCORES)

# For a Metropolis chain: the wanted answer's probability in the first scene and in each proposal, and each draw.
CHANCES = [0.80, 0.79, 0.70, 0.85, 0.84, 0.82, 0.95, 0.93, 0.90, 0.99, 0.92, 0.97]
DRAWS = [0.30, 0.01, 0.99, 0.60, 0.10, 0.50, 0.70, 0.20, 0.90, 0.25, 0.95]


def at(series, step):
    """Return the value for an evaluation after so many updates. One just before an interval's end counts as at it."""
    return series[min(max((step + 1) // INTERVAL - 1, 0), len(series) - 1)] if step else 0.0
