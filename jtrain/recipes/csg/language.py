"""Postfix programs of spheres, cubes and cylinders: as text, as instructions and as tokens.

An instruction is a kind, a centre's x, y and z, a size (a radius, or a cube's side) and a cylinder's height.
"""

import functools
import itertools
import re
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from jax import Array
from jaxtyping import Int

SPHERE, CUBE, CYLINDER, UNION, INTERSECTION, DIFFERENCE, END = range(7)
SIDE = 64
"""Programs are written in a volume of this side, whatever grid they are rendered on."""

CENTRES, SIZES = range(8, 57, 8), range(8, 33, 4)
PRIMITIVES = 6631
STOP = PRIMITIVES + END - UNION
START = TOKENS = STOP + 1
MOST_TOKENS = 31

Program = Int[np.ndarray, "t 6"]
Numbers = TypeVar("Numbers", np.ndarray, Array)

_LONG, _SHORT, _SYMBOLS = ("sp", "cu", "cy"), ("p", "u", "y"), "+*-$"
_PRIMITIVE = re.compile(r"([a-z]+)\s*\(([^()]*)\)", re.IGNORECASE | re.ASCII)
_NUMBER = re.compile(r"[0-9]{1,3}")


class ExpressionError(ValueError):
    def __init__(self, column: int, cause: str) -> None:
        super().__init__(f"column {column}: {cause}")


def parse(expression: str, on_vocabulary: bool = False, most: int = MOST_TOKENS) -> Program:
    """Read a valid program of at most `most` tokens, in either spelling. Spaces and a final $ are allowed."""
    program: list[list[int]] = []
    body, position, depth = expression.rstrip().removesuffix("$").rstrip(), 0, 0
    while (position := len(body) - len(body[position:].lstrip())) < len(body):
        column, character = position + 1, body[position]
        if len(program) == most:
            raise ExpressionError(column, f"the program has more than {most} tokens")
        if character in _SYMBOLS[:-1]:
            if depth < 2:
                raise ExpressionError(column, f"{character} needs two shapes before it, and has {depth}")
            program.append([UNION + _SYMBOLS.index(character), 0, 0, 0, 0, 0])
            position, depth = position + 1, depth - 1
        elif match := _PRIMITIVE.match(body, position):
            program.append(_read_primitive(match, on_vocabulary))
            position, depth = match.end(), depth + 1
        else:
            rest = body[position : position + 12]
            raise ExpressionError(column, f"{rest!r} begins neither a primitive, such as sp(32,32,32,8), nor + * or -")
    if depth != 1:
        cause = f"{depth} shapes are left, which need {depth - 1} more of + * or -" if depth else "there is no program"
        raise ExpressionError(len(body) + 1, cause)
    return np.array(program, np.int32)


def spell(program: Program, names: Sequence[str] = _LONG) -> str:
    """Write a program up to its end."""
    instructions = itertools.takewhile(lambda instruction: instruction[0] != END, program.tolist())
    return "".join(
        _SYMBOLS[kind - UNION] if kind >= UNION else f"{names[kind]}({','.join(map(str, numbers[: _arity(kind)]))})"
        for kind, *numbers in instructions
    )


def reach(primitives: Int[Numbers, "*n 6"]) -> Int[Numbers, "*n 3"]:
    """Return how far each primitive's voxels go from its centre, along each axis."""
    library, kind, size = primitives.__array_namespace__(), primitives[..., 0], primitives[..., 4]
    across = library.where(kind == CUBE, (size - 1) // 2, size - 1)
    return library.stack([across, across, library.where(kind == CYLINDER, (primitives[..., 5] - 1) // 2, across)], -1)


@functools.cache
def instructions() -> Int[np.ndarray, "tokens+1 6"]:
    """Return each token's instruction. START, the last, does nothing. The order is that of the short spellings."""
    primitives = []
    for x, y, z, size in itertools.product(CENTRES, CENTRES, CENTRES, SIZES):
        primitives += [[SPHERE, x, y, z, size, 0]] * _fits_round(size, x, y, z)
        primitives += [[CUBE, x, y, z, size, 0]] * _fits_flat(size, x, y, z)
        primitives += [[CYLINDER, x, y, z, size, h] for h in SIZES if _fits_round(size, x, y) and _fits_flat(h, z)]
    primitives.sort(key=lambda instruction: spell(np.array([instruction]), _SHORT))
    others = [[kind, 0, 0, 0, 0, 0] for kind in (UNION, INTERSECTION, DIFFERENCE, END, END)]
    return np.array(primitives + others, np.int32)


def token_names() -> list[str]:
    return [spell(instruction[None], _SHORT) or _SYMBOLS[-1] for instruction in instructions()[:TOKENS]]


def to_tokens(program: Program, length: int) -> list[int]:
    """Number a program of the vocabulary's primitives, and fill it up with STOP."""
    return [_token_ids()[tuple(row)] for row in program.tolist()] + [STOP] * (length - len(program))


def _read_primitive(match: re.Match[str], on_vocabulary: bool) -> list[int]:
    name, numbers, column = match[1].lower(), [part.strip() for part in match[2].split(",")], match.start() + 1
    if name not in (*_LONG, *_SHORT):
        raise ExpressionError(column, f"{match[1][:20]} is not a primitive: those are sp, cu and cy, or p, u and y")
    kind = (*_LONG, *_SHORT).index(name) % len(_LONG)
    if len(numbers) != _arity(kind) or not all(map(_NUMBER.fullmatch, numbers)):
        meaning = ("radius", "side", "radius, height")[kind]
        raise ExpressionError(column, f"{name} takes {_arity(kind)} whole numbers: x, y, z, {meaning}")
    values = [*map(int, numbers)]
    if max(values[:3]) >= SIDE or not 1 <= min(values[3:]) <= max(values[3:]) <= 2 * SIDE:
        raise ExpressionError(column, f"a centre must be from 0 to {SIDE - 1}, and a size from 1 to {2 * SIDE}")
    instruction = [kind, *values, 0][:6]
    if on_vocabulary and tuple(instruction) not in _token_ids():
        cause = "centres are multiples of 8, sizes multiples of 4 from 8 to 32, and it must lie inside the volume"
        raise ExpressionError(column, f"{spell(np.array([instruction]))} is not in the vocabulary: {cause}")
    return instruction


@functools.cache
def _token_ids() -> dict[tuple[int, ...], int]:
    return {tuple(instruction): token for token, instruction in enumerate(instructions()[:TOKENS].tolist())}


def _arity(kind: int) -> int:
    return 5 if kind == CYLINDER else 4


def _fits_round(radius: int, *centres: int) -> bool:
    return all(radius <= centre <= SIDE - radius for centre in centres)


def _fits_flat(side: int, *centres: int) -> bool:
    return all(side / 2 <= centre < SIDE - side / 2 for centre in centres)
