"""Characters to ids and back."""

from collections.abc import Iterable

PAD, START, END, UNKNOWN = range(4)
RESERVED = 4


class Vocabulary:
    """Numbers the characters, in their given order, after the four reserved ids."""

    def __init__(self, characters: str) -> None:
        self.characters = characters
        self._ids = {character: index for index, character in enumerate(characters, RESERVED)}

    def __len__(self) -> int:
        return RESERVED + len(self.characters)

    def missing_from(self, text: Iterable[str]) -> list[str]:
        return sorted(set(text) - self._ids.keys())

    def encode(self, text: str) -> list[int]:
        return [self._ids.get(character, UNKNOWN) for character in text]

    def decode(self, ids: Iterable[int]) -> str:
        """Return the characters of `ids`, leaving out the reserved ones."""
        return "".join(self.characters[index - RESERVED] for index in ids if index >= RESERVED)


def describe_characters(characters: list[str], most: int = 12) -> str:
    """List characters with their code points, since many of the troublesome ones are invisible."""
    listed = ", ".join(f"{character!r} (U+{ord(character):04X})" for character in characters[:most])
    return listed + (f" and {len(characters) - most} more" if len(characters) > most else "")
