"""Importing the weights of the original Text2Scene, and of Hugging Face BERTs."""
