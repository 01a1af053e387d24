"""Readers for file formats. They know nothing about recipes or splits.

Bad input raises an error whose message says what is wrong and, where possible, how to fix it.

- `text`, `tables` and `numeric`: text, JSON, CSV and TSV files.
- `images` and `dicom`: image files.
- `records`: TensorFlow Datasets.
- `hub` and `word_vectors`: pretrained weights.
- `folders` and `handles`: finding files, and keeping them open.
"""
