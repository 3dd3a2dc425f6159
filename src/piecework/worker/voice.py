"""What the worker says to its user."""

import logging
import re
from typing import Final

log: Final = logging.getLogger("piecework.worker")

_CONTROLS: Final = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def be_heard() -> None:
    """Print to stderr, unless the program has set up logging."""
    if not log.hasHandlers():
        log.addHandler(logging.StreamHandler())
        log.setLevel(logging.INFO)


def printable(text: str) -> str:
    """An error can quote a stranger's payload, which must neither steer the terminal nor pass for a line of ours."""
    return _CONTROLS.sub(lambda found: repr(found[0])[1:-1], text).rstrip().replace("\n", "\n    ")
