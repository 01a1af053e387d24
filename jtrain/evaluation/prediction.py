"""A loop for a recipe's `predict`, which batches the inputs and reports those that cannot be read."""

import functools
import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from jtrain.contract.recipe import Infer, Row
from jtrain.data.source import Example
from jtrain.errors import BadInputError, InputError
from jtrain.threads import starmap_in_threads

Item = TypeVar("Item")

_MAX_THREADS = 8
"""More would wait for the GIL, and each holds a decoded input."""


class Request(NamedTuple):
    """One input, ready for the model.

    Example:
        >>> request = jtrain.Request({"x": np.float32(2)}, lambda output: {"y": float(output["y"])})
    """

    example: Example
    describe: Callable[[Example], Row]
    """Turns the model's outputs for this example into the fields of its row."""
    length: int = 0
    """What `Infer` groups the examples by."""


class SecondLook(Example):
    """An altered copy of an example, which the model is given to check its first answer. It is no input of its own."""


class PlainRow(Row):
    """A row for which the command line prints `plain` in place of JSON, or nothing if that is None."""

    def __init__(self, fields: Row, plain: str | None) -> None:
        super().__init__(fields)
        self.plain = plain


def name_input(row: Row) -> str:
    """Name a row's input for a message, with its page if it has one."""
    return f"Page {row['page']} of {row['input']}" if "page" in row else str(row["input"])


def is_file_content(item: Any) -> bool:
    """Tell whether an input is a file's bytes, or an open file."""
    return isinstance(item, bytes | bytearray | memoryview) or callable(getattr(item, "read", None))


def read_content(item: Any) -> bytes:
    """Return the bytes of such an input. A file is read from where it stands, and is left open."""
    if isinstance(item, io.TextIOBase):
        raise InputError('An open file must be binary. Open it with the mode "rb".')
    return bytes(item.read() if hasattr(item, "read") else item)


def try_to_prepare(prepare: Callable[[Row, Item], Request], name: Any, item: Item) -> tuple[Row, Request | None]:
    """Return an input's row so far, and its request. A bad input has an `error` in its row, and no request."""
    row = {"input": name}
    try:
        return row, prepare(row, item)
    except BadInputError as error:
        return row | {"error": str(error)}, None


def predict_in_order(
    inputs: Iterable[tuple[Any, Item]],
    prepare: Callable[[Row, Item], Request],
    infer: Infer,
    chunk_size: int = 256,
    in_threads: bool = False,
) -> Iterator[Row]:
    """Yield a row for each input, in order, holding only `chunk_size` prepared inputs at a time.

    Args:
        inputs: Pairs of a name, which becomes the row's `input`, and the item itself.
        prepare: Takes the row so far, to which it may add fields, and the item. If it raises `BadInputError`, the row
            gets an `error` and the other inputs go on.
        infer: Runs the model.
        chunk_size: Larger chunks fill batches of one shape better, and take more memory.
        in_threads: Prepare and describe on several threads. That pays if the time goes to Pillow or NumPy.

    Example:
        >>> def prepare(row, text):
        ...     if not text.isdecimal():
        ...         raise jtrain.BadInputError("is no number")
        ...     return jtrain.Request({"x": np.int32(text)}, lambda output: {"y": int(output["x"])})
        >>> list(jtrain.predict_in_order([("a", "7"), ("b", "?")], prepare, lambda examples, lengths: examples))
        [{'input': 'a', 'y': 7}, {'input': 'b', 'error': 'is no number'}]
    """
    starmap: Any = _starmap_on_all_cores if in_threads else itertools.starmap
    attempts = starmap(functools.partial(try_to_prepare, prepare), inputs)
    while chunk := list(itertools.islice(attempts, chunk_size)):
        requests = {position: request for position, (_, request) in enumerate(chunk) if request}
        examples = [request.example for request in requests.values()]
        lengths = [request.length for request in requests.values()]
        outputs = dict(zip(requests, infer(examples, lengths), strict=True))
        yield from starmap(_finish, ((*attempt, outputs.get(position)) for position, attempt in enumerate(chunk)))


def _starmap_on_all_cores(function: Callable[..., Any], calls: Iterable[tuple]) -> Iterator[Any]:
    import loky  # Its count heeds a container's limit. Other predictions are spared importing it.

    return starmap_in_threads(function, calls, min(loky.cpu_count(), _MAX_THREADS))


def _finish(row: Row, request: Request | None, output: Example) -> Row:
    return row | request.describe(output) if request else row
