"""Images listed in a CSV file, with a column for each finding, a column of classes, or a column of votes."""

import collections
import logging
import os
import re
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from jtrain.data import images, tables, text
from jtrain.data.image_scan import scan_files
from jtrain.data.problems import Problem
from jtrain.errors import InputError
from jtrain.recipes.classify.labelled import NEGATIVE, Labelled, Tasks, task_key
from jtrain.recipes.classify.votes import count_votes

logger = logging.getLogger(__name__)

_PATIENT, _STUDY, _CLASS = ("patient", "patientid", "subjectid"), ("study", "studyid"), ("label", "class", "category")
_NOT_TASKS = (
    "",
    "sex",
    "gender",
    "age",
    "frontal/lateral",
    "ap/pa",
    "split",
    "fold",
    "model",
    "id",
    "index",
    "unnamed:0",
)
_LABEL = re.compile(r"(\+?1|-?0|-1|-2)([.,]0*)?([eE][-+]?0+)?")
_WORDS = {"": NEGATIVE, "true": 1, "false": 0}
_MISSING = ("na", "n/a", "#n/a", "nan", "null", "?", "-")
_MOST_CLASSES, _MOST_VIEWS = 1000, 5


class Table(Labelled):
    def __init__(
        self, file: str, data: ConfigDict, where: str | None, known: Sequence[str], exclusive: bool | None
    ) -> None:
        """`known` names the tasks or classes, and `exclusive` says which they are, where that is settled."""
        self.origin, lines = file, text.read_lines(file)
        header = tables.find_header(
            lines, lambda names: len(names) > 1 and not set(names).isdisjoint(tables.PATH_NAMES)
        )
        if header is None:
            raise InputError(
                f"{file} has no header with a column Path and a column of labels. Save it as CSV, with one."
            )
        problems: list[Problem] = []
        rows = list(tables.read_body(file, lines, header, True, problems))
        self._header, self._columns = header, Tasks(list(header.written), False)
        if where:
            name, _, values = where.partition("=")
            column, kept = self._column(name), {value.strip() for value in values.split(",")}
            rows = [row for row in rows if row.cells[column] in kept]
        if not rows and not problems:
            raise InputError(f"{file} has no row{f' in which {where}' if where else 's'}.")
        self._rows, self._faults = rows, dict[int, str]()
        written = self._cells(*tables.PATH_NAMES) or []
        self.names = _resolve(written, file, data.root)
        self._read_labels(data, known, exclusive)
        self._read_groups(written)
        scanned = file + f" in {data.root}" * bool(data.root) + f" where {where}" * bool(where)
        _, self.checksums, errors = scan_files(self.names, scanned)
        faults = self._faults | {row: f"{self.names[row]} {cause}" for row, cause in errors.items()}
        self.problems = problems + [Problem(file, rows[row].number, cause, row) for row, cause in faults.items()]
        del self._rows

    def content(self, row: int) -> bytes:
        return images.read_file(self.names[row])

    def _column(self, name: str) -> int:
        return self._columns.find([name], self.origin, "columns")[0]

    def _cells(self, *names: str) -> list[str] | None:
        """Return the cells of the one column that has any of these names."""
        columns = [index for index, name in enumerate(self._header.names) if name in names]
        if len(columns) > 1:
            both = " and ".join(self._header.written[column] for column in columns)
            raise InputError(f"{self.origin}:{self._header.number}: {both} mean the same. Rename all but one.")
        return [row.cells[columns[0]] for row in self._rows] if columns else None

    def _read_labels(self, data: ConfigDict, known: Sequence[str], exclusive: bool | None) -> None:
        if data.votes:
            column = self._column(data.votes)
            cells, lines = [row.cells[column] for row in self._rows], [row.number for row in self._rows]
            self.set_votes(votes := count_votes(cells, data.restore_zeros, self.origin, lines), data.votes)
            for row in np.flatnonzero(~votes.any(1)).tolist():
                self._faults[row] = f"the votes are {cells[row]!r}, not zeros and ones; format that column as text"
            return
        classes = self._cells(*_CLASS)
        if exclusive is None:
            names_columns = bool(known) and {*map(task_key, known)} <= {*map(task_key, self._header.written)}
            exclusive = not names_columns and _are_classes(classes or ())
            if exclusive and not known and (findings := set(self._label_columns()) - self._class_columns):
                raise InputError(
                    f"{self.origin} has both a column of classes and findings such as "
                    f"{self._header.written[min(findings)]}. List the classes or the findings in data.tasks."
                )
        if exclusive:
            if classes is None or len(set(classes)) > _MOST_CLASSES:
                raise InputError(f"{self.origin} needs a column Label, with at most {_MOST_CLASSES:,} classes.")
            classes = [_plain(text.normalise(name)) for name in classes]
            for row in self.set_classes(classes, known, sorted(set(classes) - {""})):
                self._faults[row] = f"the class {classes[row]!r} is unknown" if classes[row] else "it has no class"
            return
        columns = self._columns.find(known, self.origin, "columns") if known else self._find_tasks()
        self.tasks = Tasks(list(known or (self._header.written[column] for column in columns)), exclusive=False)
        self.labels = np.zeros((len(self._rows), len(columns)), np.int8)
        for task, column in enumerate(columns):
            cells = [row.cells[column] for row in self._rows]
            values = {cell: _label(cell) for cell in set(cells)}
            for index, cell in enumerate(cells):
                if values[cell] is None:
                    self._faults[index] = f"{self.tasks.names[task]} is {cell!r}, not 1, 0, -1 or blank"
                else:
                    self.labels[index, task] = values[cell]

    @property
    def _class_columns(self) -> set[int]:
        return {column for column, name in enumerate(self._header.names) if name in _CLASS}

    def _label_columns(self) -> list[int]:
        """Most of a column decides, so that a slip in one cell is reported and does not cost the whole task."""
        columns = []
        for column, name in enumerate(self._header.names):
            if name not in (*_NOT_TASKS, *_PATIENT, *_STUDY, *tables.PATH_NAMES):
                filled = [_is_label(row.cells[column]) for row in self._rows if row.cells[column]]
                columns += [column] * (2 * sum(filled) > len(filled))
        return columns

    def _find_tasks(self) -> list[int]:
        names = [self._header.written[column] for column in self._label_columns()]
        if not names:
            raise InputError(f"{self.origin} has no column of 1, 0, -1 or blank, nor a column Label of classes.")
        others = ", ".join(name for name in self._header.written if name and name not in names)
        logger.info("data.tasks is not set, so the tasks are the columns of labels. These are not: %s.", others)
        return self._columns.find(names, self.origin, "columns")

    def _read_groups(self, written: Sequence[str]) -> None:
        """CheXpert's paths end in patientN/studyN/FILE."""
        matches = [re.search(r"(patient\d+)[/\\](study\d+)[/\\][^/\\]+$", path) for path in written]
        patients, studies = ([match[part] if match else "" for match in matches] for part in (1, 2))
        patients, studies = self._cells(*_PATIENT) or patients, self._cells(*_STUDY) or studies
        # One patient may be patient00109 in a path, 109 after a spreadsheet, and 109.0 after pandas.
        patients = [re.sub(r"^(?:patient)?0*(?=\d+$)", "", _plain(patient)) for patient in patients]
        self.patients = patients if any(patients) else None
        if any(studies):
            self.studies = [f"{p}/{s}" if s else path for p, s, path in zip(patients, studies, written, strict=True)]
            if (most := max(collections.Counter(self.studies).values())) > _MOST_VIEWS:
                logger.warning(
                    "%s has a study of %d images, scored as one. Is its Study column that?", self.origin, most
                )


def _plain(cell: str) -> str:
    return re.sub(r"^(\d+)[.,]0+$", r"\1", cell)


def _are_classes(cells: Sequence[str]) -> bool:
    """A slip or a missing value among zeros and ones does not make classes of them."""
    others = collections.Counter(cell for cell in cells if not _is_label(cell) and cell.lower() not in _MISSING)
    return 2 * others.total() > len(cells) or any(count > 1 for count in others.values())


def _label(cell: str) -> int | None:
    match = _LABEL.fullmatch(cell.replace("\N{MINUS SIGN}", "-"))
    return int(match[1]) if match else _WORDS.get(cell.lower())


def _is_label(cell: str) -> bool:
    return _label(cell) is not None


def _resolve(written: Sequence[str], file: str, root: str | None) -> list[str]:
    """CheXpert's paths begin with the name of the CSV's own folder, which may have been renamed since."""
    folder = os.path.dirname(file)
    top, _, rest = (written[0] if written else "").replace("\\", "/").partition("/")
    names_own_folder = top == os.path.basename(folder) or top.startswith("CheXpert-v")
    if root is None and rest and names_own_folder and not os.path.isdir(os.path.join(folder, top)):
        written = [path.replace("\\", "/").removeprefix(f"{top}/") for path in written]
    return [text.resolve_path(path, root or folder) for path in written]
