"""Lines listed in a file: `path<TAB>text` rows, or a CSV or TSV table with a header."""

import os

import numpy as np
from ml_collections import ConfigDict

from jtrain.data import images, tables, text
from jtrain.data.image_scan import Crop, scan_files
from jtrain.data.problems import Problem
from jtrain.errors import InputError
from jtrain.recipes.ocr.lines import Lines, clean_label

_USUAL_NAMES = {
    "path_column": tables.PATH_NAMES,
    "text_column": ("text", "label", "transcription", "transcript", "words", "ground_truth", "gt", "caption"),
}


class AnnotatedLines(Lines):
    """Paths are relative to `data.root`, or else to the file."""

    def __init__(self, file: str, data: ConfigDict, crop: Crop) -> None:
        self.origin, self.crop = file, crop
        lines = text.read_lines(file)
        header, columns = _read_header(file, lines, data)
        folder = data.root or os.path.dirname(file)
        numbers, paths, texts = [], [], []
        problems: list[Problem] = []
        for number, cells in tables.read_body(file, lines, header, data.quoted, problems):
            if cause := _row_fault(cells, columns):
                problems.append(Problem(file, number, cause))
            else:
                numbers.append(number)
                paths.append(text.resolve_path(cells[columns[0]], folder))
                texts.append(clean_label(cells[columns[1]]))
        self.numbers, self.names, self.texts = np.array(numbers, int), paths, texts
        self.sizes, self.checksums, errors = scan_files(paths, f"{file} in {data.root}" if data.root else file, crop)
        hint = "; if this row is a header, name its columns in data.path_column and data.text_column"
        for index, cause in errors.items():
            may_be_header = index == header.number == 0 and not os.path.splitext(paths[0])[1]
            problems.append(self.problem(index, f"{paths[index]} {cause}" + hint * may_be_header))
        self.problems = problems

    def content(self, row: int) -> bytes:
        return images.read_file(self.names[row])


def _read_header(file: str, lines: list[str], data: ConfigDict) -> tuple[tables.Header, tuple[int, int]]:
    """Return the header, at line 0 if there is none, and the columns of the path and the text."""
    wanted = {key: (data[key],) if data[key] else usual for key, usual in _USUAL_NAMES.items()}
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
    raise InputError(
        f"{file}:{first[0]}: {'no row has a tab, and ' * (not has_tabs)}{first[1][:80]!r} is not a header with the "
        f"columns {wanted['path_column'][0]} and {wanted['text_column'][0]}. Write path<TAB>text rows, add that "
        "header, or name your columns in data.path_column and data.text_column."
    )


def _row_fault(cells: list[str], columns: tuple[int, int]) -> str | None:
    if not cells[columns[0]]:
        return "no image path"
    if breaks := cells[columns[1]].count("\n"):
        return f"the text runs over {breaks + 1} lines of the file; is a closing quote missing?"
    return None
