"""What the worker says to its user."""

import logging
from typing import Final

from piecework.protocol.text import visible

log: Final = logging.getLogger("piecework.worker")


def log_to_stderr_by_default() -> None:
    if not log.hasHandlers():
        log.addHandler(logging.StreamHandler())
        log.setLevel(logging.INFO)


def printable(text: str) -> str:
    """An error can quote a stranger's payload, which must neither steer the terminal nor pass for a line of ours."""
    return visible(text).rstrip().replace("\n", "\n    ")
