"""`python -m benchmarks survey`: every command and Python call of every recipe, beside a floor."""
