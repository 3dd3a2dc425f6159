"""Why a job was given back."""

import traceback
from typing import Final, NamedTuple

from piecework.protocol.errors import PieceworkError
from piecework.protocol.limits import MAX_REASON_CHARS

# A traceback starts at the first frame that is not in one of these.
_OUR_MODULES: Final = ("piecework.worker.", "piecework.protocol.", "asyncio.")


def reason_for(error: BaseException) -> str:
    """What the creator is told. A traceback would show the worker's paths and code, so it stays in its log."""
    try:
        message = str(error)
    except Exception:
        message = ""
    if not isinstance(error, PieceworkError):
        message = f"{type(error).__name__}: {message}" if message else type(error).__name__
    return message.encode(errors="replace").decode()[:MAX_REASON_CHARS]


class Failure(NamedTuple):
    """`reason` goes to the creator, and `details` to the worker's log."""

    reason: str
    details: str = ""

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(_OUR_MODULES):
            frames = frames.tb_next
        details = "".join(traceback.format_exception(type(error), error, frames)) if frames else ""
        return cls(reason_for(error), details.encode(errors="replace").decode())
