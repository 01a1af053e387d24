"""Examples: a program's tokens, which the step renders, or a shape that has no program."""

import dataclasses
import hashlib
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int, UInt32

from jtrain.data.source import Example, Source
from jtrain.recipes.csg import language
from jtrain.recipes.csg.language import STOP


@dataclasses.dataclass
class ProgramSource(Source):
    programs: Int[np.ndarray, "n t"]
    """Filled up with STOP, which `example` adds once more, so that the longest has one too."""

    def __len__(self) -> int:
        return len(self.programs)

    def example(self, index: int, rng: np.random.Generator | None) -> Example:
        return {"tokens": np.append(self.programs[index], STOP).astype(np.int32)}

    def name(self, index: int) -> str:
        return language.spell(language.instructions()[self.programs[index]])

    def fingerprint(self) -> str:
        return f"{len(self)} programs, {_digest(self.programs)}"


@dataclasses.dataclass
class ShapeSource(Source):
    names: Sequence[str]
    solids: UInt32[np.ndarray, "n x y words"]

    def __len__(self) -> int:
        return len(self.solids)

    def example(self, index: int, rng: np.random.Generator | None) -> Example:
        return {"solid": self.solids[index]}

    def name(self, index: int) -> str:
        return self.names[index]

    def fingerprint(self) -> str:
        return f"{len(self)} shapes, {_digest(self.solids)}"


def _digest(array: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()[:12]
