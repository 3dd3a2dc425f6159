"""Deciding which of a run's results to pay for."""

import inspect
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Final

from piecework.client.job import AsyncJob
from piecework.client.options import Check
from piecework.local.threads import in_thread
from piecework.protocol.attachments import BadAttachment, WrongHash
from piecework.protocol.units import Token

log = logging.getLogger("piecework")

_CHECK_FAILED: Final = "The result did not pass the creator's check."
UNREADABLE: Final = "The result is not valid as the JSON or text that it claims to be."
# However slow a check is, what it has passed is paid and handed back this soon, and a run can stop.
_TURN_S: Final = 0.1


@dataclass
class CheckReport:
    """How far one start of a run has checked the results that it handed back."""

    results: int = 0
    own: int = 0
    checked: int = 0
    # The rewards of the jobs that were bought as checks, or in place of a liar's.
    cost: int = 0
    bought: int = 0
    nobody_could_check: int = 0
    liars: set[str] = field(default_factory=set)

    def note_unchecked(self, worker: str, count: int) -> None:
        """`worker` is as it is shown."""
        if not self.nobody_could_check:
            log.warning("No other account is there to check %s, so its results are taken unchecked.", worker)
        self.nobody_could_check += count

    def summary(self, token: Token, show: Callable[[str], str] = str, *, has_own_check: bool = False) -> str:
        """With `has_own_check`, the creator's check has judged every result."""
        # `checked` counts only the results that passed.
        share, cost, parts = f"{self.checked:,} of {self.results:,} results", token.show(self.cost), []
        if not self.results:
            parts.append("The run took no result." + f" It had ordered checks for {cost}." * bool(self.cost))
        elif has_own_check:
            parts.append(f"{share} passed your check.")
        elif self.cost and self.checked:
            parts.append(f"Checked {share}, for {cost}.")
        else:
            parts.append(f"{share} were confirmed by a check.")
            parts += [f"The run had ordered checks for {cost}."] * bool(self.cost)
        if self.own and not has_own_check:
            parts.append(f"Your own workers, which need no spot check, gave {self.own:,}.")
        if self.nobody_could_check:
            parts.append(f"No other account was there to check {self.nobody_could_check:,}.")
        if self.liars:
            parts.append(f"Caught lying, and blocked: {', '.join(map(show, sorted(self.liars)))}.")
        return " ".join(parts)


async def find_complaints(jobs: list[AsyncJob], check: Check | None) -> list[str | None]:
    """Why to dispute each job, or None to approve it, for as many at the front as there was time for."""
    if check is None:
        return [None if read_result(job) is not UNREADABLE else UNREADABLE for job in jobs]
    verdicts: Iterable[object] = _verdicts(jobs, check)
    if not inspect.iscoroutinefunction(check):
        # A check may be slow, or use the blocking client, and neither may hold up the event loop.
        verdicts = await in_thread(lambda: list(verdicts))
    found: list[str | None] = []
    for job, verdict in zip(jobs, verdicts, strict=False):
        if verdict is UNREADABLE:
            found.append(UNREADABLE)
        else:
            job._passed = bool(await verdict if inspect.isawaitable(verdict) else verdict)
            found.append(None if job._passed else _CHECK_FAILED)
    return found


def _verdicts(jobs: list[AsyncJob], check: Check) -> Iterator[object]:
    until = time.monotonic() + _TURN_S
    for job in jobs:
        result = read_result(job)
        yield result if result is UNREADABLE else check(job.payload, result)
        if time.monotonic() > until:
            return


def read_result(job: AsyncJob) -> object:
    try:
        return job._value()
    except WrongHash:
        raise
    except BadAttachment:
        return UNREADABLE
