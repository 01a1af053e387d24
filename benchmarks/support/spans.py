"""Adding up spans of time that may overlap."""


def covered_seconds(spans: list[tuple[float, float]]) -> float:
    """Return the length of the union of these spans."""
    total = 0.0
    reached = 0.0
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total
