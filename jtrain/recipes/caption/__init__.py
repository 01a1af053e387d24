"""Audio captioning: an encoder turns log-mel features into vectors, and a decoder generates a sentence from them."""
