"""Text to layout: a sentence in, object boxes out."""
