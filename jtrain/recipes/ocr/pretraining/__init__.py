"""Builds the pretrained reader `latin_print`: python -m jtrain.recipes.ocr.pretraining."""
