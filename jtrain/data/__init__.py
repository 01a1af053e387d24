"""Data on the host: data sets, their splits, the cache, file formats and the batch pipeline."""
