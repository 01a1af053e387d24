"""Characters or words to ids, and back."""

import collections
from collections.abc import Iterable, Sequence

PAD, START, END, UNKNOWN = range(4)
RESERVED = 4


class Vocabulary:
    """Numbers the tokens, in their given order, after the four reserved ids. A text's tokens are its characters."""

    def __init__(self, tokens: Sequence[str]) -> None:
        self.tokens = tokens
        self._ids = {token: index for index, token in enumerate(tokens, RESERVED)}

    def __len__(self) -> int:
        return RESERVED + len(self.tokens)

    def missing_from(self, tokens: Iterable[str]) -> list[str]:
        return sorted(set(tokens) - self._ids.keys())

    def extended(self, tokens: Iterable[str], least: int = 1) -> "Vocabulary":
        """Add the new tokens that come `least` times or more, as they first appear. The others keep their ids."""
        common = (token for token, count in collections.Counter(tokens).items() if count >= least)
        return Vocabulary(list(dict.fromkeys([*self.tokens, *common])))

    def encode(self, tokens: Iterable[str]) -> list[int]:
        return [self._ids.get(token, UNKNOWN) for token in tokens]

    def decode(self, ids: Iterable[int]) -> str:
        """Return the characters of `ids`, leaving out the reserved ones."""
        return "".join(self.tokens[index - RESERVED] for index in ids if index >= RESERVED)

    def spell(self, ids: Iterable[int], reserved: Sequence[str]) -> list[str]:
        """Return a token for each id, with these names for the reserved ones."""
        return [reserved[index] if index < RESERVED else self.tokens[index - RESERVED] for index in ids]


def describe_characters(characters: list[str], most: int = 12) -> str:
    """List characters with their code points, since many of the troublesome ones are invisible."""
    listed = ", ".join(f"{character!r} (U+{ord(character):04X})" for character in characters[:most])
    return listed + (f" and {len(characters) - most} more" if len(characters) > most else "")
