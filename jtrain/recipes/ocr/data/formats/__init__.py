"""One reader for each format that `data.train`, `data.valid` and `data.test` accept."""
