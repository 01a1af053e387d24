"""Cells that list several findings, such as `disc|box`, and telling them from classes such as `Portland, Oregon`."""

import collections
import re
from collections.abc import Collection

from jtrain.errors import InputError

SEPARATORS = {"|": "|", ";": ";", ",": ",", "space": " "}
"""The values of `data.separator`, besides `none`, in the order in which they are looked for."""

_PYTHON_LIST = re.compile(r"""\[\s*((['"])[^'"]*\2\s*,?\s*)*\]""")


def split_labels(cell: str, separator: str) -> list[str]:
    """Return the names in a cell. pandas writes a list as `['disc', 'box']`, whatever the separator is."""
    if _PYTHON_LIST.fullmatch(cell):
        return re.findall(r"""['"]([^'"]+)['"]""", cell)
    return [name for part in cell.split(SEPARATORS[separator]) if (name := part.strip())]


def find_separator(cells: Collection[str], known: Collection[str], origin: str) -> str | None:
    """Return the separator in these distinct cells, or None if each is one name. Raise `InputError` if it is unclear.

    A cell that is among the `known` tasks is one name.
    """
    unknown = sorted(cell for cell in cells if cell not in known)
    if any(map(_PYTHON_LIST.fullmatch, unknown)):
        return ","
    for name, separator in SEPARATORS.items():
        if not (lists := {cell: split_labels(cell, name) for cell in unknown if separator in cell}):
            continue
        uses = collections.Counter(part for parts in lists.values() for part in set(parts))
        alone = {part for part in uses if part in cells or part in known}
        # `dog`, `hot` and `hot dog` may be three classes, but that hardly happens twice.
        if name in "|;" or (len(alone) == len(uses) and (name == "," or len(lists) > 1 or known)):
            return name
        # Many classes' names share a word, so spaces are suspect only if nearly every word is reused.
        reused = sum(part in alone or count > 1 for part, count in uses.items())
        if not known and (reused if name == "," else reused > 0.8 * len(uses)):
            example = next(cell for cell, parts in lists.items() if any(x in alone or uses[x] > 1 for x in parts))
            raise InputError(
                f"{origin}: {example!r} may be several findings, or the name of one class. Pass "
                f"--config.data.separator={name} to split such cells, or --config.data.separator=none to keep them."
            )
    return None
