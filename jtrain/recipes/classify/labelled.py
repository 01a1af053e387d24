"""Images with a label for each task, wherever they come from."""

import abc
import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int, UInt32
from PIL import Image

from jtrain.data import images
from jtrain.data.problems import Problem
from jtrain.data.tables import column_name
from jtrain.errors import InputError, nearest

POSITIVE, NEGATIVE, UNCERTAIN, MISSING = 1, 0, -1, -2


@dataclasses.dataclass(frozen=True)
class Tasks:
    names: list[str]
    exclusive: bool
    """Whether they are classes, of which each image has exactly one."""

    def find(self, wanted: Sequence[str], origin: str, kind: str = "tasks") -> list[int]:
        """Return the positions of the `wanted` names. Case and spaces are ignored if that finds just one."""
        positions = []
        for name in wanted:
            like = [index for index, own in enumerate(self.names) if task_key(own) == task_key(name)]
            found = [index for index in like if self.names[index] == name] or like
            if len(found) != 1:
                hint = f" The nearest is {nearest(name, self.names)!r}." * (bool(self.names) and not found)
                raise InputError(f"{origin} has {len(found) or 'no'} {kind} named {name!r}.{hint}")
            positions += found
        return positions


def task_key(name: str) -> str:
    """MoCo-CXR renamed one of CheXpert's findings."""
    return column_name(name).replace("airspaceopacity", "lungopacity")


class Labelled(abc.ABC):
    """Labels in memory; the images are read when asked for."""

    origin: str
    tasks: Tasks
    names: Sequence[str]
    labels: Int[np.ndarray, "n tasks"]
    votes: Int[np.ndarray, "n 2"] | None = None
    """The numbers of negative and of positive votes, where there are raters. `labels` is then their majority."""
    checksums: UInt32[np.ndarray, " n"]
    studies: Sequence[str] | None = None
    patients: Sequence[str] | None = None
    problems: Sequence[Problem] = ()

    @abc.abstractmethod
    def content(self, row: int) -> bytes: ...

    def image(self, row: int) -> Image.Image:
        try:
            return images.decode(self.content(row))
        except images.ImageError as error:
            raise InputError(f"{self.origin}: {self.names[row]} {error}. It was whole when checked.") from None

    def set_classes(self, classes: Sequence[str], known: Sequence[str], found: Sequence[str] = ()) -> list[int]:
        """Label each row with its one class, of those `known` or else found. Return the rows of any other class."""
        self.tasks = Tasks(list(known or found or sorted(set(classes))), exclusive=True)
        if len(self.tasks.names) < 2:
            raise InputError(f"{self.origin} needs images of two classes or more.")
        positions = {name: position for position, name in enumerate(self.tasks.names)}
        numbers = np.array([positions.get(name, -1) for name in classes], int)
        self.labels = (numbers[:, None] == np.arange(len(positions))).astype(np.int8)
        return np.flatnonzero(numbers < 0).tolist()

    def set_votes(self, votes: Int[np.ndarray, "n 2"], name: str) -> None:
        self.tasks, self.votes = Tasks([name], exclusive=False), votes
        self.labels = (votes[:, 1:] > votes[:, :1]).astype(np.int8)
