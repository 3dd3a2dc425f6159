"""Closing what a program has left open when it ends."""

import atexit
from collections.abc import Callable

# The `close` of everything that is open, oldest first.
unclosed: dict[object, Callable[[], None]] = {}


@atexit.register
def close_all() -> None:
    while unclosed:
        unclosed.popitem()[1]()
