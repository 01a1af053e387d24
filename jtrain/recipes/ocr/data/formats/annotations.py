"""Lines listed in a text file: `path<TAB>text` or `path text` rows, a table with a header, or IAM's lines.txt."""

import os
import re
from collections.abc import Sequence

from jtrain.data.bad_rows import BadRow
from jtrain.data.formats import images, tables
from jtrain.data.formats.folders import FileFinder
from jtrain.data.image_loader import ImageLoader
from jtrain.errors import InputError
from jtrain.recipes.ocr.config import OcrDataConfig
from jtrain.recipes.ocr.data.formats.listed import Entry, ListedLines, choose_column, is_header, wanted_columns
from jtrain.recipes.ocr.data.formats.unknown import unknown_format

# The path ends at its first image suffix, so it may have spaces in it.
_SPACED_ROW = re.compile(rf"(.+?(?:{'|'.join(map(re.escape, images.SUFFIXES))}))(?:\s+(.*))?", re.IGNORECASE)
_NAME_AND_TEXT = re.compile(r"(\S+)\s+(.*)")
# An id, whether the words were found correctly, a grey level, a count of components, a box, and the words.
_IAM_ROW = re.compile(r"(\S+)\s+(?:ok|err?)(?:\s+-?\d+){6}\s+(.*)")
_ROWS_SAMPLED = 20

NumberedRows = Sequence[tuple[int, str]]


def read_annotations(file: str, lines: list[str], data: OcrDataConfig, loader: ImageLoader) -> ListedLines:
    """Image paths are relative to `data.root`, or else to the file's folder."""
    folder, finder = data.root or os.path.dirname(file), loader.rules.finder()
    if header := tables.find_header(lines, lambda names: is_header(names, data)):
        place, wanted = f"{file}:{header.number}", wanted_columns(data)
        path_column, text_column = (header.names.index(choose_column(place, header.names, *x)) for x in wanted.items())
        entries, bad_rows = _read_table(file, lines, header, path_column, text_column, data, finder)
        return ListedLines(file, entries, bad_rows, data.root, loader)
    if not (rows := [(number, x) for number, line in enumerate(lines, 1) if (x := line.strip(" \t\ufeff"))]):
        raise InputError(f"{file} is empty. Each row must be an image's path, a tab, and its text.")
    has_tabs, cells = any("\t" in line for line in lines), rows[0][1].split("\t")
    if data.path_column or data.text_column or (len(cells) > 2 and "." not in cells[0]):
        raise _lacks_header(file, rows[0], has_tabs, data)
    if _mostly_match(_IAM_ROW, uncommented := [row for row in rows if not row[1].startswith("#")]):
        return ListedLines(file, *_read_iam(file, uncommented, folder, finder), data.root, loader)
    if not any("\t" in row for _, row in rows) and _mostly_match(_SPACED_ROW, rows) and _has_a_label(rows):
        return ListedLines(file, *_read_spaced(file, rows, _SPACED_ROW, folder, finder), data.root, loader)
    if not has_tabs and _begin_with_images(rows, folder, finder):
        return ListedLines(file, *_read_spaced(file, rows, _NAME_AND_TEXT, folder, finder), data.root, loader)
    if not has_tabs:
        raise _lacks_header(file, rows[0], has_tabs, data)
    entries, bad_rows = _read_table(file, lines, tables.Header(0, "\t", ["path", "text"]), 0, 1, data, finder)
    listed = ListedLines(file, entries, bad_rows, data.root, loader)
    if entries and not os.path.splitext(entries[0].path)[1]:
        hint = "; if this row is a header, name its columns in data.path_column and data.text_column"
        listed.bad_rows = [bad._replace(cause=bad.cause + hint) if bad.row == 0 else bad for bad in listed.bad_rows]
    return listed


def _read_table(
    file: str,
    lines: list[str],
    header: tables.Header,
    path_column: int,
    text_column: int,
    data: OcrDataConfig,
    finder: FileFinder,
) -> tuple[list[Entry], list[BadRow]]:
    entries, bad_rows, folder = list[Entry](), list[BadRow](), data.root or os.path.dirname(file)
    ends_in_text = text_column == len(header.names) - 1
    for number, cells in tables.read_body(file, lines, header, data.quoted, bad_rows, ends_in_text):
        if not cells[path_column]:
            bad_rows.append(BadRow(file, number, "no image path"))
        elif breaks := cells[text_column].count("\n"):
            cause = f"the text runs over {breaks + 1} lines of the file; is a closing quote missing?"
            bad_rows.append(BadRow(file, number, cause))
        else:
            entries.append(Entry(number, finder.find(cells[path_column], folder), cells[text_column]))
    return entries, bad_rows


def _read_spaced(
    file: str, rows: NumberedRows, pattern: re.Pattern[str], folder: str, finder: FileFinder
) -> tuple[list[Entry], list[BadRow]]:
    entries, bad_rows = [], []
    for number, row in rows:
        if (match := pattern.fullmatch(row)) and match[2]:
            entries.append(Entry(number, finder.find(match[1], folder), match[2]))
        else:
            bad_rows.append(BadRow(file, number, f"{row[:80]!r} is not an image's path, a space and its text"))
    return entries, bad_rows


def _read_iam(file: str, rows: NumberedRows, folder: str, finder: FileFinder) -> tuple[list[Entry], list[BadRow]]:
    """IAM keeps the line a01-000u-00 in lines/a01/a01-000u/, and this file in ascii/ beside that folder."""
    entries, bad_rows = [], []
    for number, row in rows:
        if not (match := _IAM_ROW.fullmatch(row)):
            bad_rows.append(BadRow(file, number, f"{row[:80]!r} does not have the nine fields of IAM's lines.txt"))
            continue
        name, tops = match[1], [os.path.join(folder, top) for top in ("", "lines", "../lines")]
        nested = [os.path.join(top, name.partition("-")[0], name.rpartition("-")[0]) for top in tops]
        entries.append(Entry(number, finder.find(f"{name}.png", *tops, *nested), match[2].replace("|", " ")))
    return entries, bad_rows


def _mostly_match(pattern: re.Pattern[str], rows: NumberedRows) -> bool:
    sample = rows[:_ROWS_SAMPLED]
    return 2 * sum(bool(pattern.fullmatch(row)) for _, row in sample) > len(sample)


def _begin_with_images(rows: NumberedRows, folder: str, finder: FileFinder) -> bool:
    """Tell whether most rows have an image's name without its suffix, and then a text."""
    sample = rows[:_ROWS_SAMPLED]
    names = [match[1] for _, row in sample if (match := _NAME_AND_TEXT.fullmatch(row))]
    return 2 * sum(os.path.isfile(finder.find(name, folder)) for name in names) > len(sample)


def _has_a_label(rows: NumberedRows) -> bool:
    return any((match := _SPACED_ROW.fullmatch(row)) and match[2] for _, row in rows[:_ROWS_SAMPLED])


def _lacks_header(file: str, first: tuple[int, str], has_tabs: bool, data: OcrDataConfig) -> InputError:
    path_names, text_names = wanted_columns(data).values()
    no_tabs = "" if has_tabs else "no row has a tab, and "
    cause = (
        f"{no_tabs}{first[1][:80]!r} is not a header with the columns {path_names[0]} and {text_names[0]}. "
        "Write path<TAB>text rows, add that header, or name your columns in data.path_column and data.text_column."
    )
    return unknown_format(file, f"{file}:{first[0]}: {cause}")
