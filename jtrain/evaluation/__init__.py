"""Using a trained model: loading it, scoring it and predicting with it."""
