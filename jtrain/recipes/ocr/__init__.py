"""Text-line recognition."""
