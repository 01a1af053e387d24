"""The binvox format: a text header, and then run-length encoded voxels."""

import numpy as np
from jaxtyping import Bool

from jtrain.errors import BadInputError

_MAX_HEADER_BYTES = 4096


def parse_binvox(content: bytes, max_side: int) -> Bool[np.ndarray, "x y z"]:
    """Decode a file's content, or raise `BadInputError`. The file's axis order, x z y, becomes x y z."""
    lines = content[:_MAX_HEADER_BYTES].split(b"\n")
    words = [line.split() for line in lines]
    if words[0][:1] != [b"#binvox"]:
        raise BadInputError("does not begin with #binvox")
    if [b"data"] not in words[:-1]:
        raise BadInputError("is cut short: its header has no data line")
    header = words.index([b"data"])
    sides = next((line[1:] for line in words[:header] if line[:1] == [b"dim"]), [])
    if len(sides) != 3 or not all(side.isdigit() and 1 <= int(side) <= max_side for side in sides):
        raise BadInputError(f"needs a dim line with three sides, each from 1 to {max_side}")
    shape = [*map(int, sides)]
    runs = np.frombuffer(content, np.uint8, offset=sum(len(line) + 1 for line in lines[: header + 1]))
    values, counts = runs[: len(runs) // 2 * 2].reshape(-1, 2).T
    found, wanted = int(counts.sum(dtype=np.int64)), int(np.prod(shape))
    if found != wanted:
        fault = "is cut short" if found < wanted else "is damaged"
        raise BadInputError(f"{fault}: it has {found:,} voxels, where its dim line promises {wanted:,}")
    return np.repeat(values > 0, counts).reshape(shape).transpose(0, 2, 1)
