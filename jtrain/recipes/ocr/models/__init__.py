"""The compact recogniser and VietOCR's networks, and decoding with them."""
