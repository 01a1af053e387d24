"""Converts text between logical order, in which it is typed and stored, and visual order, from left to right.

A model reads an image from left to right, so it learns right-to-left text in visual order.
Users of an exported model copy this file, so it must import nothing from jtrain.
"""

import itertools
import re
import unicodedata
from collections.abc import Container, Iterable

from bidi import get_display
from bidi.mirror import MIRRORED

Placed = list[tuple[int, str]]
"""The characters of a reordered text, each with the index that it had before."""

_DIRECTIONS = {"L": "L", "R": "R", "AL": "R"}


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
    """Reverse and mirror the runs, by rules L2 to L4. python-bidi's own result would not say where each came from."""
    # The debugging output has a level for each byte of UTF-8.
    report = str(get_display(text := _join(placed), base_dir=base, debug=True)).rpartition("levels: [")[2]
    by_byte = [int(level) for level in re.findall(r"Level\(\s*(\d+)", report)]
    levels = [by_byte[start] for start in itertools.accumulate((len(x.encode()) for x in text[:-1]), initial=0)]
    level_of = {index: level for (index, _), level in zip(placed, levels, strict=True)}
    for least in range(max(levels), 0, -1):
        runs = itertools.groupby(placed, lambda item, least=least: level_of[item[0]] >= least)  # type: ignore[misc]
        placed = [item for is_turned, run in runs for item in (_flip([*run], alphabet) if is_turned else run)]
    return placed


def _flip(placed: Placed, alphabet: Container[str]) -> Placed:
    """Return the mirror image of some text. A combining mark stays after its letter."""
    clusters: list[Placed] = []
    for index, character in placed:
        if not clusters or unicodedata.bidirectional(character) != "NSM":
            clusters.append([])
        mirrored = MIRRORED.get(character, character)
        clusters[-1].append((index, mirrored if character in alphabet and mirrored in alphabet else character))
    return [item for cluster in reversed(clusters) for item in cluster]


def _directions(text: str) -> str:
    """Return L or R for each letter."""
    return "".join(_DIRECTIONS.get(unicodedata.bidirectional(x), "") for x in text)


def _join(placed: Placed) -> str:
    return "".join(character for _, character in placed)
