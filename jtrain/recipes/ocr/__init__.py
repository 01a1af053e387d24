"""OCR: reads the text in an image of one line. See docs/ocr.md."""
