"""Questions about pictures, answered by module networks or by baselines."""
