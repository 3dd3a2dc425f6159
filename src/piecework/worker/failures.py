"""Why a job was given back, and the errors with which a handler says whether to try it again."""

import traceback
from typing import Final, NamedTuple

from piecework.local.home import SCRATCH, home
from piecework.protocol.attachments import BadAttachment, WrongHash
from piecework.protocol.errors import PieceworkError
from piecework.protocol.instructions import FailJob
from piecework.protocol.limits import MAX_REASON_CHARS, MAX_RETRY_AFTER_MS
from piecework.protocol.records import Job
from piecework.protocol.units import Seconds, to_ms

# A traceback starts at the first frame that is not in one of these.
_OUR_MODULES: Final = ("piecework.worker.", "piecework.protocol.", "asyncio.")


class Reject(PieceworkError):
    """Raise it in a handler when another try cannot help. The creator sees the reason."""

    def __init__(self, reason: str = "the handler rejected it.") -> None:
        super().__init__(reason)


class Retry(PieceworkError):
    """Raise it in a handler to have the job tried again, no sooner than `after` seconds. It uses one retry."""

    def __init__(self, reason: str = "the handler asked for another try.", *, after: Seconds = 0) -> None:
        if not isinstance(reason, str):
            raise TypeError(f"Retry takes a reason. For a delay, write Retry(after={reason!r})")
        super().__init__(reason)
        self.after_ms = to_ms(after)


def reason_for(error: BaseException) -> str:
    """What the creator is told. A traceback would show the worker's paths and code, so it stays in its log."""
    try:
        message = str(error)
    except Exception:
        message = ""
    if not isinstance(error, PieceworkError):
        message = f"{type(error).__name__}: {message}" if message else type(error).__name__
    # Errors about a job's files name their paths, and the home's usually has the name of the machine's user in it.
    message = message.replace(f"{home().absolute()}/{SCRATCH}/", f"{SCRATCH}/")
    return message.encode(errors="replace").decode()[:MAX_REASON_CHARS]


class Failure(NamedTuple):
    """`reason` goes to the creator, and `details` to the worker's log. With `is_final`, another try cannot help."""

    reason: str
    details: str = ""
    is_final: bool = False
    retry_after_ms: int | None = None

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, Reject):
            return cls(reason_for(error), is_final=True)
        if isinstance(error, Retry):
            return cls(reason_for(error), retry_after_ms=min(error.after_ms, MAX_RETRY_AFTER_MS) or None)
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(_OUR_MODULES):
            frames = frames.tb_next
        details = "".join(traceback.format_exception(type(error), error, frames)) if frames else ""
        # With no frame of the handler's, it is the job's own payload that cannot be read.
        is_unreadable = not frames and isinstance(error, BadAttachment) and not isinstance(error, WrongHash)
        return cls(reason_for(error), details.encode(errors="replace").decode(), is_unreadable)

    def instruction(self, job: Job, reason_hash: bytes) -> FailJob:
        return FailJob(job.id, job.attempt, reason_hash, self.is_final, self.retry_after_ms)

    @property
    def text(self) -> str:
        """For the worker's own log."""
        return f"{self.reason}\n{self.details}".rstrip()
