"""Deciding which of a run's results to pay for."""

import inspect
import time
from collections.abc import Iterable, Iterator
from typing import Final

from piecework.client.job import AsyncJob
from piecework.client.options import Check
from piecework.local.threads import in_thread
from piecework.protocol.attachments import BadAttachment, WrongHash

_CHECK_FAILED: Final = "The result did not pass the creator's check."
_UNREADABLE: Final = "The result is not valid as the JSON or text that it claims to be."
# However slow a check is, what it has passed is paid and handed back this soon, and a run can stop.
_TURN_S: Final = 0.1


async def find_complaints(jobs: list[AsyncJob], check: Check | None) -> list[str | None]:
    """Why to dispute each job, or None to approve it, for as many at the front as there was time for."""
    if check is None:
        return [None if _read(job) is not _UNREADABLE else _UNREADABLE for job in jobs]
    verdicts: Iterable[object] = _verdicts(jobs, check)
    if not inspect.iscoroutinefunction(check):
        # A check may be slow, or use the blocking client, and neither may hold up the event loop.
        verdicts = await in_thread(lambda: list(verdicts))
    found: list[str | None] = []
    for job, verdict in zip(jobs, verdicts, strict=False):
        if verdict is _UNREADABLE:
            found.append(_UNREADABLE)
        else:
            job._passed = bool(await verdict if inspect.isawaitable(verdict) else verdict)
            found.append(None if job._passed else _CHECK_FAILED)
    return found


def _verdicts(jobs: list[AsyncJob], check: Check) -> Iterator[object]:
    until = time.monotonic() + _TURN_S
    for job in jobs:
        result = _read(job)
        yield result if result is _UNREADABLE else check(job.payload, result)
        if time.monotonic() > until:
            return


def _read(job: AsyncJob) -> object:
    try:
        return job._value()
    except WrongHash:
        raise
    except BadAttachment:
        return _UNREADABLE
