"""From a config to programs or shapes for training and validation."""

import functools
import logging
import os
import zlib
from collections.abc import Iterable, Iterator

import numpy as np
from ml_collections import ConfigDict

from jtrain.data import text
from jtrain.data.folders import find_files
from jtrain.data.problems import Problem, report_problems
from jtrain.data.splits import is_held_out
from jtrain.errors import InputError
from jtrain.recipes.csg import demo, language, sampler, voxels
from jtrain.recipes.csg.data import ProgramSource, ShapeSource

logger = logging.getLogger(__name__)

_LISTS = (".txt", ".txt.gz")

CsgSource = ProgramSource | ShapeSource


class CsgSets:
    """A set is read when first needed, so that `eval` works without the training data, and `predict` without any."""

    def __init__(self, data: ConfigDict, framing: voxels.Framing, wants_shapes: bool) -> None:
        self._data, self._framing, self._wants_shapes = data, framing, wants_shapes

    def training(self) -> CsgSource:
        return self._split[0]

    def validation(self) -> CsgSource | None:
        if self._data.valid:
            return self._read(self._data.valid)
        if self._data.train:
            return self._split[1]
        logger.info("data.valid is not set, so scores are on built-in demo data.")
        return self._built_in("valid", demo.VALIDATION_SHAPES if self._wants_shapes else demo.VALIDATION_PROGRAMS)

    @functools.cached_property
    def _split(self) -> tuple[CsgSource, CsgSource | None]:
        """Examples are held out by their content, so that copies stay together whatever the seed or their order."""
        data = self._data
        if not data.train:
            return self._built_in("train", data.demo_examples), None
        whole = self._read(data.train)
        if isinstance(whole, ShapeSource) and not self._wants_shapes:
            raise InputError(f"{data.train} has shapes, and no programs to learn from. Use --config=csg_self_train.")
        if isinstance(whole, ProgramSource) and self._wants_shapes:
            raise InputError(f"{data.train} has programs, and self-training takes voxel files. Use --config=csg.")
        if data.valid or not data.valid_share:
            return whole, None
        keys = np.array([zlib.crc32(x) for x in (whole.solids if isinstance(whole, ShapeSource) else whole.programs)])
        held = is_held_out(keys, data.valid_share)
        return _select(whole, np.flatnonzero(~held)), _select(whole, np.flatnonzero(held)) if held.any() else None

    def _built_in(self, split: str, count: int) -> CsgSource:
        if not self._wants_shapes:
            return ProgramSource(sampler.sample_programs(split, count))
        pieces = enumerate(demo.furniture(split, count))
        return self._gather(
            (x for number, piece in pieces for x in self._framing.split(piece, f"{split} {number}")), ""
        )

    def _read(self, path: str) -> CsgSource:
        files = list_files(path)
        if shapes := [file for file in files if not is_expression_list(file)]:
            return self._gather((shape for file in shapes for shape in self._framing.read(file)), path)
        programs, problems, most = [], [], self._data.max_tokens
        for file in files:
            for number, line in read_expressions(file):
                try:
                    programs.append(language.to_tokens(language.parse(line, on_vocabulary=True, most=most), most))
                except language.ExpressionError as error:
                    problems.append(Problem(file, number, str(error)))
        report_problems(problems, self._data.skip_bad_rows)
        if not programs:
            raise InputError(f"{path} has no programs in .txt files, and no {', '.join(voxels.SUFFIXES)} files.")
        return ProgramSource(np.array(programs, np.int32))

    def _gather(self, shapes: Iterable[voxels.Shape], path: str) -> ShapeSource:
        names, problems, count = dict[bytes, str](), [], 0
        for name, solid in shapes:
            if isinstance(solid, str):
                problems.append(Problem(name, 0, solid))
            else:
                names.setdefault(solid.tobytes(), name)
                count += 1
        report_problems(problems, self._data.skip_bad_rows)
        if not names:
            raise InputError(f"{path} has no shape that can be used.")
        if len(names) < count:
            logger.info("Left out %d shapes that are copies of others.", count - len(names))
        grid = self._framing.grid
        return ShapeSource([*names.values()], np.frombuffer(b"".join(names), "<u4").reshape(len(names), grid, grid, -1))


def list_files(path: str) -> list[str]:
    """Return a file itself or, in name order, a folder's voxel files. A folder without any gives its .txt files."""
    if not os.path.isdir(path):
        return [path]
    # The original keeps a cache of primitives beside its expression lists.
    shapes = [file for file in find_files(path, voxels.SUFFIXES) if os.path.basename(file) != "primitives.h5"]
    return shapes or [*find_files(path, _LISTS)]


def is_expression_list(path: str) -> bool:
    return path.lower().endswith(_LISTS)


def read_expressions(file: str) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank, with their numbers. A spreadsheet's quotes become spaces, keeping columns."""
    for number, line in enumerate(text.read_lines(file), 1):
        if cell := line.strip():
            yield number, line if text.unquote(cell) == cell else line.replace('"', " ")


def _select(source: CsgSource, rows: np.ndarray) -> CsgSource:
    if isinstance(source, ProgramSource):
        return ProgramSource(source.programs[rows])
    return ShapeSource([source.names[row] for row in rows], source.solids[rows])
