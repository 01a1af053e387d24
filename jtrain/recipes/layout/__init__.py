"""Text to layout: given a sentence, predict the boxes of the objects that it describes."""
