"""The letters that an OCR system found in each image, with their positions."""

import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jtrain.data.formats import text
from jtrain.data.source import Example
from jtrain.errors import InputError

ALPHABET = string.ascii_lowercase
MAX_LETTERS = 200
"""The limit for one image."""


class Letters(NamedTuple):
    """Each image's letters, from top to bottom and then from left to right."""

    ids: Int[np.ndarray, "images n"]
    """1 is the letter a, and 0 is padding."""
    places: Float[np.ndarray, "images n 2"]
    """x and y, as shares of the width and height."""

    @classmethod
    def of(cls, images: Sequence[Any], origin: str) -> "Letters":
        """Check and pad the tokens of each image. `origin` names their file in errors."""
        rows = [_parse_tokens(tokens, f"{origin}, image {image}") for image, tokens in enumerate(images)]
        table = np.zeros((len(rows), max([1, *map(len, rows)]), 3), np.float32)
        for padded, row in zip(table, rows, strict=True):
            padded[: len(row)] = np.reshape(row, (-1, 3))
        return cls(table[..., 2].astype(np.int32), table[..., 1::-1].copy())

    def covering(self, image: int, origin: str) -> "Letters":
        """Return these letters, after checking that they reach as far as this image."""
        if image >= len(self.ids):
            raise InputError(
                f"{origin} has the tokens of {len(self.ids):,} images, but image {image:,} is asked about."
            )
        return self

    def example(self, image: int) -> Example:
        return {"letters": self.ids[image], "places": self.places[image]}

    def to_json(self, image: int) -> list[dict[str, Any]]:
        """Return an image's tokens as a file has them."""
        pairs = zip(self.ids[image], self.places[image].tolist(), strict=True)
        return [{"body": ALPHABET[index - 1], "pixel_coords": place} for index, place in pairs if index]

    def shuffled(self) -> "Letters":
        """Give each image another one's letters, as a control."""
        cycle = np.random.default_rng(0).permutation(len(self.ids))
        return Letters(*(field[np.roll(cycle, 1)][np.argsort(cycle)] for field in self))


def read_letters(file: str) -> Letters:
    """Read a JSON file that has a list of tokens for each image index."""
    content = text.read_json(file)
    listed = content.get("tokens") if isinstance(content, dict) else None
    if not isinstance(listed, list):
        raise InputError(f'{file} must hold {{"tokens": [...]}}, with a list of tokens for each image.')
    return Letters.of(listed, file)


def _parse_tokens(tokens: Any, place: str) -> list[tuple[float, float, int]]:
    try:
        found: list[Any] = [(token["body"].strip().lower(), *map(float, token["pixel_coords"][:2])) for token in tokens]
        invalid = [(body, x, y) for body, x, y in found if body not in [*ALPHABET] or not (0 <= x <= 1 and 0 <= y <= 1)]
    except (LookupError, TypeError, AttributeError, ValueError):
        raise InputError(f'{place}: tokens are written as [{{"body": "a", "pixel_coords": [x, y]}}, ...].') from None
    if invalid:
        raise InputError(f"{place}: {invalid[0]} must be one letter from a to z, at shares of the width and height.")
    if len(found) > MAX_LETTERS:
        raise InputError(f"{place} has {len(found):,} tokens. The limit is {MAX_LETTERS}.")
    return sorted((y, x, ALPHABET.index(body) + 1) for body, x, y in found)
