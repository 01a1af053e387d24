"""Whole pages: their files, the lines on them, and PAGE and ALTO XML."""
