"""What a run shows: `console` output, `logs` of metrics and messages, and an HTML `report` with `pictures`."""
