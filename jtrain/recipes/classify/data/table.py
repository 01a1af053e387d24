"""Images listed in a CSV file, with a column for each finding, a column of classes, or a column of votes."""

import abc
import collections
import functools
import logging
import os
import re
import sys
from collections.abc import Mapping, Sequence

import numpy as np

from jtrain.data import cache
from jtrain.data.formats import tables, text
from jtrain.data.formats.folders import FileFinder
from jtrain.data.image_loader import ImageLoader, ImageScan
from jtrain.errors import InputError, list_some
from jtrain.recipes.classify.config import ClassifyDataConfig
from jtrain.recipes.classify.data.dataset import MISSING, NEGATIVE, POSITIVE, LabelledImages, Tasks, find_name, task_key
from jtrain.recipes.classify.data.label_lists import find_separator, split_labels
from jtrain.recipes.classify.data.votes import count_votes

logger = logging.getLogger(__name__)

# Column names, as `tables.column_name` normalises them.
_PATIENT, _STUDY = ("patient", "patientid", "subjectid"), ("study", "studyid")
_CLASS, _CLASS_LIST = ("label", "class", "category"), ("labels", "classes", "categories", "tags", "findinglabels")
_METADATA = ("", "sex", "gender", "age", "frontal/lateral", "ap/pa", "split", "fold", "model")
_NOT_TASKS = (*_METADATA, "id", "index", "unnamed:0", *_PATIENT, *_STUDY, *tables.PATH_NAMES)

_STUDY_PATH = re.compile(r"(?P<patient>patient\d+)[/\\](?P<study>study\d+)[/\\][^/\\]+$")
_PATIENT_PREFIX = re.compile(r"^(?:patient)?0*(?=\d+$)")
_LABEL = re.compile(r"(\+?1|-?0|-1|-2)([.,]0*)?([eE][-+]?0+)?")
_LABEL_WORDS = {"true": POSITIVE, "false": NEGATIVE}
_BLANK_LABELS: dict[str | None, int] = {"negative": NEGATIVE, "missing": MISSING}
_BLANK_CAUSE = "is blank; if that means absent, pass --config.data.blank=negative, or =missing if it means unknown"
_MISSING_VALUES = ("", "na", "n/a", "#n/a", "nan", "null", "?", "-")
_MAX_CLASSES, _MAX_VIEWS = 1000, 5


class LabelTable(LabelledImages):
    """Images whose labels are the cells of a table. A subclass calls `_keep_rows`, `_read_labels` and `_set_scan`."""

    header: tables.Header
    line_numbers: list[int]

    @abc.abstractmethod
    def read_again(self) -> list[tables.Row]:
        """Return all rows of the table, for `jtrain pack`. Their cells are not kept in memory."""

    def _keep_rows(self, header: tables.Header, rows: list[tables.Row], where: str | None) -> None:
        self.header, self._rows = header, rows
        if where:
            name, _, values = where.partition("=")
            kept = {value.strip() for value in values.split(",")}
            self._rows = [row for row, cell in zip(self._rows, self._column(name), strict=True) if cell in kept]
        if not self._rows and not self.bad_rows:
            raise InputError(f"{self.origin} has no row in which {where}." if where else f"{self.origin} has no rows.")
        self.line_numbers = [row.number for row in self._rows]
        self.names = self._optional_column(tables.PATH_NAMES)
        id_column = tables.find_id_column(header.written)
        if id_column and not self.names:
            self.names = self._column(id_column)

    def _read_labels(self, config: ClassifyDataConfig, tasks: Tasks | None) -> None:
        self.blank = config.blank
        known = tasks.names if tasks else config.tasks
        if config.votes:
            cells = self._column(config.votes)
            self.set_votes(votes := count_votes(cells, config.restore_zeros, self.place), config.votes)
            cause = "has the votes {!r}, not zeros and ones; format that column as text"
            self.add_bad_rows({row: cause.format(cells[row]) for row in np.flatnonzero(~votes.any(1)).tolist()})
        elif tasks.exclusive if tasks else self._has_classes(known):
            if not tasks and (separator := self._find_separator(config, known)):
                self._read_lists(separator, known)
            else:
                self._read_classes(known)
        elif tasks and not self._has_columns(known) and self._class_cells():
            self._read_lists(self._find_separator(config, known), known)
        else:
            self._read_findings(known or self._find_tasks())
        patients, studies = self._optional_column(_PATIENT), self._optional_column(_STUDY)
        del self._rows  # The cells are most of the memory, and the data set is pickled for each worker.
        self._read_groups(self.names, patients, studies)

    def _set_scan(self, scan: ImageScan, errors: Mapping[int, str]) -> None:
        self.scan = scan
        self.add_bad_rows({row: f"{self.names[row]} {cause}" for row, cause in errors.items()}, "the image")

    def _column(self, name: str) -> list[str]:
        """Return the cells of a column that must exist."""
        index = find_name(name, self.header.written, self.origin, "columns")
        return [row.cells[index] for row in self._rows]

    def _optional_column(self, synonyms: Sequence[str]) -> list[str]:
        """Return the cells of the column that has one of these names, or an empty list if there is none."""
        names = [name for name in self.header.written if tables.column_name(name) in synonyms]
        if len(names) > 1:
            raise InputError(f"{self.origin}:{self.header.number}: {' and '.join(names)} mean the same. Keep one.")
        return self._column(names[0]) if names else []

    def _class_cells(self) -> list[str]:
        """A column `Labels` counts only where none is called `Label`, and no others hold labels."""
        return self._optional_column(_CLASS) or ([] if self._label_columns else self._optional_column(_CLASS_LIST))

    def _has_columns(self, names: Sequence[str]) -> bool:
        return set(map(task_key, names)) <= set(map(task_key, self.header.written))

    def _find_separator(self, config: ClassifyDataConfig, known: Sequence[str]) -> str | None:
        if config.separator:
            return None if config.separator == "none" else config.separator
        return find_separator({*map(text.normalise, self._class_cells())}, known, self.origin)

    def _read_lists(self, separator: str | None, known: Sequence[str]) -> None:
        """Read findings that are named in one column. Those that the model does not have are left out."""
        cells = self._class_cells()
        listed = {x: split_labels(text.normalise(x), separator) if separator else [text.normalise(x)] for x in {*cells}}
        found = sorted({name for names in listed.values() for name in names} - {""})
        if len(names := list(known) or found) > _MAX_CLASSES:
            raise InputError(f"{self.origin} names {len(names):,} findings. The most is {_MAX_CLASSES:,}.")
        if others := [name for name in found if name not in names]:
            logger.warning("%s has findings that are not tasks, and are ignored: %s.", self.origin, list_some(others))
        positions = {name: position for position, name in enumerate(names)}
        self.tasks, self.labels = Tasks(names, exclusive=False), np.zeros((len(self), len(names)), np.int8)
        for row, cell in enumerate(cells):
            self.labels[row, [positions[name] for name in listed[cell] if name in positions]] = POSITIVE

    def _has_classes(self, known: Sequence[str]) -> bool:
        """Decide whether the file's labels are classes or findings, given the names in `data.tasks`."""
        cells = self._class_cells()
        if known and self._has_columns(known):
            return False
        # One typo or missing value among zeros and ones does not make a column of classes.
        others = collections.Counter(x for x in cells if _parse_label(x) is None and x.lower() not in _MISSING_VALUES)
        has_classes = 2 * others.total() > len(cells) or max(others.values(), default=0) > 1
        findings = [name for name in self._label_columns if tables.column_name(name) not in _CLASS]
        if has_classes and findings and not known:
            raise InputError(
                f"{self.origin} has both a column of classes and findings such as {findings[0]}. "
                "List the classes or the findings in data.tasks."
            )
        return has_classes

    def _read_classes(self, known: Sequence[str]) -> None:
        cells = self._class_cells()
        if len(cells) < len(self) or len(set(cells)) > _MAX_CLASSES:
            raise InputError(f"{self.origin} needs a column Label, with at most {_MAX_CLASSES:,} classes.")
        self.set_classes([_strip_decimals(text.normalise(cell)) for cell in cells], known)

    def _read_findings(self, names: Sequence[str]) -> None:
        self.tasks, self.labels = Tasks(list(names), exclusive=False), np.zeros((len(self), len(names)), np.int8)
        for task, name in enumerate(names):
            cells = self._column(name)
            values = {cell: _parse_label(cell) for cell in set(cells) - {""}}
            values[""] = _BLANK_LABELS.get(self.blank)
            self.labels[:, task] = [values[cell] or 0 for cell in cells]
            if None in values.values():
                bad = {row: cell for row, cell in enumerate(cells) if values[cell] is None}
                causes = {row: f"is {cell!r}, not 1, 0 or -1" if cell else _BLANK_CAUSE for row, cell in bad.items()}
                self.add_bad_rows(causes, name)

    @functools.cached_property
    def _label_columns(self) -> list[str]:
        """Name the columns whose filled cells are mostly labels. One typo is then a bad row, not a lost task."""
        names = []
        for index, name in enumerate(self.header.written):
            if tables.column_name(name) not in _NOT_TASKS:
                filled = collections.Counter([row.cells[index] for row in self._rows])
                del filled[""]
                if 2 * sum(count for cell, count in filled.items() if _parse_label(cell) is not None) > filled.total():
                    names.append(name)
        return names

    def _find_tasks(self) -> list[str]:
        if not (names := self._label_columns):
            raise InputError(f"{self.origin} has no column of 1, 0, -1 or blank, nor a column Label of classes.")
        others = ", ".join(name for name in self.header.written if name and name not in names)
        logger.info("data.tasks is not set, so every column of labels is a task. These columns are not: %s.", others)
        return names

    def _read_groups(self, paths: Sequence[str], patients: Sequence[str], studies: Sequence[str]) -> None:
        """Read patients and studies from their columns, or from paths that end in patientN/studyN/FILE."""
        patients, studies = patients or _from_paths(paths, "patient"), studies or _from_paths(paths, "study")
        # One patient may be patient00109 in a path, 109 after a spreadsheet, and 109.0 after pandas.
        plain = {name: _PATIENT_PREFIX.sub("", _strip_decimals(name)) for name in set(patients)}
        patients = [plain[name] for name in patients]
        self.patients = patients if any(patients) else ()
        if any(studies):
            self.studies = [f"{p}/{s}" if s else path for p, s, path in zip(patients, studies, paths, strict=True)]
            if (most := max(collections.Counter(self.studies).values())) > _MAX_VIEWS:
                logger.warning("%s has a study of %d images, scored as one. Check its column Study.", self.origin, most)


class ImageTable(LabelTable):
    """The rows of a CSV file that has a header and a column of image paths.

    Args:
        file: The CSV file.
        config: The `data` keys.
        where: A filter on the rows, as `COLUMN=VALUE,VALUE`.
        tasks: The model's tasks. With None they are taken from `data.tasks`, or else from the file's columns.
        loader: Scans the images.
    """

    def __init__(
        self, file: str, config: ClassifyDataConfig, where: str | None, tasks: Tasks | None, loader: ImageLoader
    ) -> None:
        self.origin, self.bad_rows, lines = file, [], text.read_lines(file)
        header = _find_header(lines, tables.PATH_NAMES) or _find_header(lines, tables.ID_NAMES)
        if header is None:
            raise InputError(f"{file} has no header with a column Path and a column of labels. Add one, and use CSV.")
        self._stamp = cache.file_stamp(file)
        self._keep_rows(header, list(tables.read_body(file, lines, header, True, self.bad_rows)), where)
        del lines
        self._read_labels(config, tasks)
        self.names = _resolve_paths(self.names, file, config.root, loader.rules.finder())
        self._set_scan(*loader.scan_files(self.names, f"{file} where {where}" if where else file))

    def read_again(self) -> list[tables.Row]:
        lines = text.read_lines(self.origin)
        if cache.file_stamp(self.origin) != self._stamp:
            raise InputError(f"{self.origin} changed while it was packed. Pack again.")
        return list(tables.read_body(self.origin, lines, self.header, True, []))


def _find_header(lines: Sequence[str], path_names: Sequence[str]) -> tables.Header | None:
    return tables.find_header(lines, lambda names: len(names) > 1 and any(name in path_names for name in names))


def _from_paths(paths: Sequence[str], part: str) -> list[str]:
    return [sys.intern(match[part]) if match else "" for match in map(_STUDY_PATH.search, paths)]


def _strip_decimals(cell: str) -> str:
    """Turn `2.0` or `2,0` into `2`."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", cell)


def _parse_label(cell: str) -> int | None:
    """Return the label that a cell holds, or None if it holds something else."""
    match = _LABEL.fullmatch(cell.replace("\N{MINUS SIGN}", "-"))
    return int(match[1]) if match else _LABEL_WORDS.get(cell.lower())


def _resolve_paths(paths: Sequence[str], file: str, root: str | None, finder: FileFinder) -> list[str]:
    """Locate the images. CheXpert's paths begin with the name of the CSV's own folder, which may have been renamed."""
    folder = os.path.dirname(file)
    top, _, rest = (paths[0] if paths else "").replace("\\", "/").partition("/")
    is_own_folder = text.normalise(top) == text.normalise_name(os.path.basename(folder)) or top.startswith("CheXpert-v")
    if root is None and rest and is_own_folder and not os.path.isdir(text.resolve_path(top, folder)):
        paths = [path.replace("\\", "/").removeprefix(f"{top}/") for path in paths]
    return [finder.find(path, root or folder) for path in paths]
