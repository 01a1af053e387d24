"""Folders in which each image has its text beside it in NAME.gt.txt, as Tesseract, kraken and ocropy keep them."""

import collections
import logging
import os

from jtrain.data import images, text
from jtrain.data.folders import find_files
from jtrain.data.image_scan import Crop, scan_files
from jtrain.data.problems import Problem
from jtrain.errors import InputError
from jtrain.recipes.ocr.lines import Lines, clean_label

logger = logging.getLogger(__name__)

_LABEL = ".gt.txt"
# ocropy keeps several forms of a line, as NAME.bin.png and so on. This is the order in which Tesseract takes them.
_FORMS = ("", ".bin", ".nrm", ".raw")


class PairedLines(Lines):
    def __init__(self, folder: str, crop: Crop) -> None:
        self.origin, self.crop = folder, crop
        labels, pictures = _list_files(folder)
        if not labels:
            raise InputError(
                f"{folder} is a folder with no {_LABEL} file in it, and is not an LMDB data set. "
                f"Put each image's text in NAME{_LABEL} beside it, or name an annotation file instead."
            )
        self._labels, paths, texts = [], [], []
        problems: list[Problem] = []
        for stem, label in labels.items():
            candidates = next(filter(None, (pictures.get(stem + form) for form in _FORMS)), [])
            rows = [row for row in _read(label, problems) if row.strip()]
            if problems and problems[-1].file == label:
                continue
            if len(candidates) != 1:
                found = " and ".join(map(os.path.basename, candidates))
                problems.append(Problem(label, 0, f"both {found} fit it" if found else "it has no image beside it"))
            elif len(rows) > 1:
                problems.append(Problem(label, 0, f"it has {len(rows)} lines of text; an image must be of one line"))
            else:
                self._labels.append(label)
                paths.append(candidates[0])
                texts.append(clean_label("".join(rows)))
        labelled = {path for stem in labels for form in _FORMS for path in pictures.get(stem + form, ())}
        if unlabelled := sorted({path for paths in pictures.values() for path in paths} - labelled):
            logger.warning("%d images have no %s and are left out, such as %s.", len(unlabelled), _LABEL, unlabelled[0])
        self.names, self.texts = paths, texts
        self.sizes, self.checksums, errors = scan_files(paths, folder, crop)
        self.problems = problems + [self.problem(row, f"{paths[row]} {cause}") for row, cause in errors.items()]

    def content(self, row: int) -> bytes:
        return images.read_file(self.names[row])

    def problem(self, row: int, cause: str) -> Problem:
        return Problem(self._labels[row], 0, cause, row)


def _list_files(folder: str) -> tuple[dict[str, str], dict[str, list[str]]]:
    """Return the label files by their stems, and the images by each stem that a label for them could have."""
    labels, pictures = {}, collections.defaultdict(list)
    for path in find_files(folder, (*images.SUFFIXES, _LABEL)):
        if os.path.isdir(path):
            raise InputError(f"{path}: this folder cannot be listed. Mend its permissions.")
        name = text.normalise(path)
        if name.lower().endswith(_LABEL):
            labels[name[: -len(_LABEL)]] = path
        else:
            pictures[name].append(path)
            pictures[os.path.splitext(name)[0]].append(path)
    return labels, pictures


def _read(label: str, problems: list[Problem]) -> list[str]:
    try:
        return text.read_lines(label)
    except InputError as error:
        problems.append(Problem(label, 0, str(error).removeprefix(label).partition(" ")[2].rstrip(".")))
        return []
