"""Scenes from COCO files or the demo, and how their sentences and boxes become arrays."""
