"""A multilayer perceptron on rows of numbers."""
