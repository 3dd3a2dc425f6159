"""Keeps a worker's top-level code from posting or paying twice, when a handler's process has to run it again.

The first process keeps the receipts of what that code sent. The others are given those receipts, and send nothing.
"""

import os
import sys
import threading
from collections.abc import Sequence
from traceback import walk_stack
from typing import Final

import msgspec

from piecework.protocol.errors import PieceworkError
from piecework.protocol.instructions import Instruction
from piecework.protocol.replies import Receipt

# Holds EVERYTHING, or the names of the modules whose top-level code has run before. Child processes inherit it.
VARIABLE: Final = "PIECEWORK_RERUN"
EVERYTHING: Final = "*"
_MOST_RECEIPTS: Final = 100

_repeated = os.environ.get(VARIABLE, "").split()
_sent = 0
_receipts: list[tuple[str, Receipt]] = []


def is_repeating() -> bool:
    """Whether this process is running code that the worker's own process has run before."""
    if not _repeated or EVERYTHING in _repeated:
        return bool(_repeated)
    frames = walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
    return any(at.f_code.co_name == "<module>" and at.f_globals.get("__name__") in _repeated for at, _ in frames)


def set_repeating(*, is_on: bool) -> None:
    _repeated[:] = [EVERYTHING] * is_on


def before_sending() -> None:
    global _sent
    if is_repeating():
        raise PieceworkError(
            "this process ran a worker's top-level code again, so what it sends could be paid for twice. "
            "Post from a program of its own, or move what starts threads or a GPU into a @worker.setup function."
        )
    _sent += 1


def record(instructions: Sequence[Instruction], receipt: Receipt) -> None:
    """Only lone instructions are kept: how calls are gathered into transactions differs from one time to the next."""
    if len(instructions) == 1 and _sent == len(_receipts) + 1 <= _MOST_RECEIPTS and not receipt.payloads:
        _receipts.append((type(instructions[0]).__name__, receipt))


def recorded() -> bytes | None:
    """The receipts of all that this process has sent, or None if some were not kept."""
    return msgspec.json.encode(_receipts) if _sent == len(_receipts) else None


def replay(instructions: Sequence[Instruction]) -> Receipt | None:
    """The receipt that the first process got at this point, if this process is repeating it."""
    if EVERYTHING not in _repeated:
        return None
    if kept := os.environ.pop(receipts_variable(), None):
        _receipts[:] = msgspec.json.decode(kept, type=list[tuple[str, Receipt]])
    is_next = _receipts and [type(each).__name__ for each in instructions] == [_receipts[0][0]]
    return _receipts.pop(0)[1] if is_next else None


def receipts_variable() -> str:
    """It names this process, because the programs that the top-level code starts must not take its receipts."""
    return f"{VARIABLE}_RECEIPTS_{os.getpid()}"
