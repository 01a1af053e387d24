"""Keeping the libraries that jtrain uses from configuring the logging of the program that uses jtrain."""

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def keep_root_logger() -> Iterator[None]:
    """Give the root logger a handler until the block ends, if it has none.

    Orbax and Grain log through Abseil, even while they are being imported. Abseil calls `logging.basicConfig` if the
    root logger has no handler, and after that the program's own call would do nothing.
    """
    with contextlib.ExitStack() as stack:
        if not logging.root.handlers and logging.lastResort:
            logging.root.addHandler(logging.lastResort)
            stack.callback(logging.root.removeHandler, logging.lastResort)
        yield
