"""Converts text between logical order, in which it is typed and stored, and visual order, from left to right.

A model reads an image from left to right, so it learns right-to-left text in visual order.
Users of an exported model copy this file, so it must import nothing from jtrain.
"""

import re
import unicodedata
from collections.abc import Container, Iterable

from bidi import get_display
from bidi.mirror import MIRRORED

Placed = list[tuple[int, str]]
"""The characters of a reordered text, each with the index that it had before."""

_DIRECTIONS = {"L": "L", "R": "R", "AL": "R"}

# Unicode's tag characters are invisible twins of ASCII. The algorithm ignores them, and moves them with the text.
_TO_TAGS = {code: 0xE0000 + code for code in range(0x20, 0x7F)}
_FROM_TAGS = {tag: code for code, tag in _TO_TAGS.items()}
_NEUTRAL = "!"
# Rule L1 would part white space from its tag. So a plain neutral character stands in for it, and ends the line.
_STAND_INS = {"WS": _NEUTRAL, "S": _NEUTRAL, "B": _NEUTRAL, "BN": ""}


def has_right_to_left(characters: Iterable[str]) -> bool:
    """Tell whether there is a letter of a right-to-left script, or an Arabic-Indic digit."""
    return any(unicodedata.bidirectional(x) in ("R", "AL", "AN") for x in characters if not x.isascii())


def is_mostly_right_to_left(text: str) -> bool:
    directions = _directions(text)
    return 2 * directions.count("R") > len(directions)


def to_visual(text: str, alphabet: Container[str]) -> str:
    """Apply the Unicode bidirectional algorithm. A bracket is mirrored if `alphabet` has both of the pair."""
    if not has_right_to_left(text):
        return text
    return _join(_reorder([*enumerate(text)], _directions(text)[:1] or "L", alphabet))


def to_logical(visual: str, alphabet: Container[str]) -> Placed:
    """Undo `to_visual`. Some pictures fit two texts, and then the direction of most of the letters decides."""
    placed = [*enumerate(visual)]
    if not has_right_to_left(visual):
        return placed
    directions = _directions(visual)
    is_clear = directions[:1] == directions[-1:]
    base = (directions[:1] or "L") if is_clear else "R" if is_mostly_right_to_left(visual) else "L"
    # The algorithm is nearly its own inverse. But it judges a number by the letter before it, which in right-to-left
    # text lies on the other side, so it is also tried on the line's mirror image.
    candidates = [_reorder(placed, base, alphabet), _flip(_reorder(_flip(placed, alphabet), base, alphabet), alphabet)]
    return next((x for x in candidates if _join(_reorder(x, base, alphabet)) == visual), candidates[0])


def _reorder(placed: Placed, base: str, alphabet: Container[str]) -> Placed:
    """Put the characters in visual order, and mirror those that run from right to left."""
    clusters = _clusters(placed)
    reordered: Placed = []
    for number, is_reversed in _display_order([_join(cluster) for cluster in clusters], base):
        cluster = clusters[number]
        reordered += _flip(cluster, alphabet) if is_reversed else cluster
    return reordered


def _display_order(pieces: list[str], base: str) -> list[tuple[int, bool]]:
    """Return the pieces' numbers from left to right, each with whether it runs from right to left.

    python-bidi returns only text, so each piece is given a tag such as `+12;`, which reads `;21+` if it is reversed.
    """
    tagged = ""
    for number, piece in enumerate(pieces):
        tagged += "".join(_STAND_INS.get(unicodedata.bidirectional(x), x) for x in piece)
        tagged += f"+{number};".translate(_TO_TAGS)
    displayed = str(get_display(tagged + _NEUTRAL, base_dir=base))
    tags = "".join(x for x in displayed if ord(x) in _FROM_TAGS).translate(_FROM_TAGS)
    order = []
    for start, digits in re.findall(r"([+;])(\d+)[+;]", tags):
        is_reversed = start == ";"
        order.append((int(digits[::-1] if is_reversed else digits), is_reversed))
    return order


def _flip(placed: Placed, alphabet: Container[str]) -> Placed:
    """Return the mirror image of some text. A combining mark stays after its letter."""
    flipped: Placed = []
    for cluster in reversed(_clusters(placed)):
        for index, character in cluster:
            mirrored = MIRRORED.get(character, character)
            has_both = character in alphabet and mirrored in alphabet
            flipped.append((index, mirrored if has_both else character))
    return flipped


def _clusters(placed: Placed) -> list[Placed]:
    """Group each character with the combining marks that follow it."""
    clusters: list[Placed] = []
    for index, character in placed:
        if not clusters or unicodedata.bidirectional(character) != "NSM":
            clusters.append([])
        clusters[-1].append((index, character))
    return clusters


def _directions(text: str) -> str:
    """Return L or R for each letter."""
    return "".join(_DIRECTIONS.get(unicodedata.bidirectional(x), "") for x in text)


def _join(placed: Placed) -> str:
    return "".join(character for _, character in placed)
