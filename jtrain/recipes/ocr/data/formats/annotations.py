"""Lines listed in a file: `path<TAB>text` rows, or a CSV or TSV table with a header."""

import os

import numpy as np

from jtrain.data.bad_rows import BadRow
from jtrain.data.formats import tables, text
from jtrain.data.image_loader import ImageLoader
from jtrain.errors import InputError
from jtrain.recipes.ocr.config import OcrDataConfig
from jtrain.recipes.ocr.data.dataset import LineDataset, clean_label

_TEXT_NAMES = ("text", "label", "transcription", "transcript", "words", "ground_truth", "gt", "caption")


class AnnotatedLines(LineDataset):
    """The lines that a file lists. Image paths are relative to `data.root`, or else to the file's folder."""

    def __init__(self, file: str, data: OcrDataConfig, loader: ImageLoader) -> None:
        self.origin, self.crop = file, loader.crop
        lines = text.read_lines(file)
        header, (path_column, text_column) = _read_header(file, lines, data)
        folder = data.root or os.path.dirname(file)
        numbers, paths, texts = [], [], []
        bad_rows: list[BadRow] = []
        ends_in_text = text_column == len(header.names) - 1
        for number, cells in tables.read_body(file, lines, header, data.quoted, bad_rows, ends_in_text):
            if not cells[path_column]:
                bad_rows.append(BadRow(file, number, "no image path"))
            elif breaks := cells[text_column].count("\n"):
                cause = f"the text runs over {breaks + 1} lines of the file; is a closing quote missing?"
                bad_rows.append(BadRow(file, number, cause))
            else:
                numbers.append(number)
                paths.append(text.resolve_path(cells[path_column], folder))
                texts.append(clean_label(cells[text_column]))
        self.line_numbers, self.names, self.texts = np.array(numbers, int), paths, texts
        self.scan, errors = loader.scan_files(paths, f"{file} in {data.root}" if data.root else file)
        if 0 in errors and not header.number and not os.path.splitext(paths[0])[1]:
            errors[0] += "; if this row is a header, name its columns in data.path_column and data.text_column"
        self.bad_rows = bad_rows + self.image_errors(errors)


def _read_header(file: str, lines: list[str], data: OcrDataConfig) -> tuple[tables.Header, tuple[int, int]]:
    """Return the header and the indices of the path and text columns. A file with no header gets one at line 0."""
    wanted = {
        "path_column": (data.path_column,) if data.path_column else tables.PATH_NAMES,
        "text_column": (data.text_column,) if data.text_column else _TEXT_NAMES,
    }
    known = {key: {*map(tables.column_name, names)} for key, names in wanted.items()}
    header = tables.find_header(lines, lambda names: all(choices.intersection(names) for choices in known.values()))
    if header is not None:
        found = {key: [i for i, name in enumerate(header.names) if name in known[key]] for key in known}
        for key, columns in found.items():
            if len(columns) > 1:
                names = " and ".join(header.names[column] for column in columns)
                raise InputError(
                    f"{file}:{header.number}: it has the columns {names}. Choose with --config.data.{key}."
                )
        return header, (found["path_column"][0], found["text_column"][0])
    first = next(((number, line) for number, line in enumerate(lines, 1) if line.strip()), None)
    if first is None:
        raise InputError(f"{file} is empty. Each row must be an image's path, a tab, and its text.")
    has_tabs, cells = any("\t" in line for line in lines), first[1].strip().split("\t")
    expects_header = data.path_column or data.text_column or (len(cells) > 2 and "." not in cells[0])
    if has_tabs and not expects_header:
        return tables.Header(0, "\t", ["path", "text"]), (0, 1)
    no_tabs = "" if has_tabs else "no row has a tab, and "
    raise InputError(
        f"{file}:{first[0]}: {no_tabs}{first[1][:80]!r} is not a header with the "
        f"columns {wanted['path_column'][0]} and {wanted['text_column'][0]}. Write path<TAB>text rows, add that "
        "header, or name your columns in data.path_column and data.text_column."
    )
