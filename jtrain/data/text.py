"""Text files, as people and spreadsheets save them."""

import gzip
import json
import os
import re
import unicodedata
import zlib
from collections.abc import Callable, Iterable
from typing import Any

from jtrain.errors import InputError

_QUOTED = re.compile(r'"(?:[^"]|"")*"')


def read_text(path: str) -> str:
    """Read a UTF-8 file, with or without a byte-order mark, under any system's line ends. A .gz file is unpacked."""
    remedy = "Save it as UTF-8."
    opener: Callable = gzip.open if os.fspath(path).endswith(".gz") else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            text = file.read()
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"{path}:{line}: this is not UTF-8 text. {remedy}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: cannot be read ({getattr(error, 'strerror', None) or error}).") from None
    if "\0" in text:
        raise InputError(f"{path}: holds zero bytes, as UTF-16 and binary files do. {remedy}")
    return text


def read_lines(path: str) -> list[str]:
    return read_text(path).split("\n")


def read_json(path: str, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    try:
        return json.loads(read_text(path), object_hook=object_hook)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}:{error.lineno}: this is not valid JSON ({error.msg}, at column {error.colno})."
        ) from None
    except RecursionError:
        raise InputError(f"{path}: this JSON is nested too deeply.") from None


def normalise(text: str) -> str:
    """Compose accents, so that a letter is one character however it was typed."""
    return unicodedata.normalize("NFC", text)


def resolve_path(written: str, folder: str) -> str:
    """Find a file that a table names, with either kind of slash and with composed or decomposed accents."""
    written = written.replace("\\", "/")
    if written.isascii():
        return os.path.join(folder, written)
    paths = [
        os.path.join(folder, form) for form in (written, normalise(written), unicodedata.normalize("NFD", written))
    ]
    return next(filter(os.path.exists, paths), paths[0])


def uses_spreadsheet_quotes(path: str, lines: Iterable[str]) -> bool:
    """Tell whether the quotes in a tab-separated file are a spreadsheet's wrapping, or part of the text."""
    certain, doubtful, bare_comma, doubled, stray = False, None, False, False, None
    for number, line in enumerate(lines, 1):
        if '"' not in line:
            bare_comma = bare_comma or "," in line
            continue
        for column, cell in enumerate(line.split("\t")):
            if '"' not in cell:
                continue
            if not _QUOTED.fullmatch(cell.strip()):
                stray = stray or (number, cell)
                continue
            doubled = doubled or '""' in cell.strip()[1:-1]
            certain = certain or column == 0 or '""' in cell
            doubtful = doubtful or ("," in cell and (number, cell))
    if stray and not doubled:
        return False
    # Some spreadsheets wrap just the cells that hold a comma, which reads exactly like quoted speech. And a stray
    # quote among doubled ones may open a cell that holds a tab or a line break.
    if unclear := stray or (not certain and not bare_comma and doubtful):
        raise InputError(
            f"{path}:{unclear[0]}: the quotes in {unclear[1]} may be text, or a spreadsheet may have added them. "
            "Pass --config.data.quoted=False to keep them, or --config.data.quoted=True to remove them."
        )
    return certain


def unquote(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell
