"""Why a job was given back, and the pause that keeps a broken machine from burning a batch."""

import traceback
from time import monotonic
from typing import Final, NamedTuple

from piecework.protocol.errors import PieceworkError
from piecework.protocol.limits import MAX_REASON_CHARS

FAILURES_IN_A_ROW: Final = 5
FIRST_PAUSE_S: Final = 10.0
_LONGEST_PAUSE_S: Final = 640.0
_REMEMBERED_JOBS: Final = 10_000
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


class Breaker:
    """Pauses the worker when different jobs keep failing, for longer each time."""

    def __init__(self) -> None:
        self.streak = 0
        self._pause_s = FIRST_PAUSE_S
        self._paused_until = 0.0
        self._failed: dict[int, None] = {}

    @property
    def is_paused(self) -> bool:
        return self.streak >= FAILURES_IN_A_ROW and monotonic() < self._paused_until

    def failed(self, job: int) -> float | None:
        """The length of the pause that starts now, if one does. A success sets `streak` to 0, which ends a pause."""
        # A job that fails here again says something about the job, and nothing new about this machine.
        if job in self._failed or self.is_paused:
            return None
        self._failed[job] = None
        if len(self._failed) > _REMEMBERED_JOBS:
            del self._failed[next(iter(self._failed))]
        self.streak += 1
        if self.streak % FAILURES_IN_A_ROW:
            return None
        self._pause_s = FIRST_PAUSE_S if self.streak == FAILURES_IN_A_ROW else min(2 * self._pause_s, _LONGEST_PAUSE_S)
        self._paused_until = monotonic() + self._pause_s
        return self._pause_s
