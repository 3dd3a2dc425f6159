"""Telling the market how far a run has got, for the dashboard. A run never waits for this, and never fails by it."""

import asyncio
import os
from collections import Counter
from contextlib import suppress
from typing import Final, Literal

from piecework.client.map.checking import CheckReport
from piecework.client.map.order import Order
from piecework.client.session import Session
from piecework.protocol.errors import Refused
from piecework.protocol.http import MAX_RUN_FAILURES, MAX_RUN_TEXT_CHARS
from piecework.protocol.queries import ReportRun
from piecework.protocol.replies import RunFailure

State = Literal["running", "finished", "stopped"]

_EVERY_S: Final = 1.0
_GIVE_UP_S: Final = 10.0
# Errors can differ for every item, and only the commonest few are sent.
_MOST_REASONS: Final = 1000


class RunReporter:
    """The counts of one start of a run. `id` is the same for each start of a named run, and None for any other."""

    def __init__(self, session: Session, order: Order, id: str | None, name: str | None, total: int | None) -> None:
        self._session, self._order, self.id = session, order, id or os.urandom(8).hex()
        self.name, self.total = name, total
        self.checks = CheckReport()
        # `done` includes the failures.
        self.done = self.spent = 0
        self._failed = self._first_id = self._last_id = 0
        self._reasons = Counter[str]()
        self._examples: dict[str, int] = {}
        self._sending: asyncio.Task[None] | None = None
        self._is_refused = False

    def note_ids(self, first: int, last: int) -> None:
        self._first_id, self._last_id = min(self._first_id or first, first), max(self._last_id, last)

    def note_failure(self, reason: str, id: int) -> None:
        self._failed += 1
        reason = _fitting(reason)
        if reason in self._reasons or len(self._reasons) < _MOST_REASONS:
            self._reasons[reason] += 1
            self._examples.setdefault(reason, id)

    def begin(self) -> None:
        self._sending = self._sending or asyncio.create_task(self._keep_sending())

    def end(self, why_stopped: str | None) -> None:
        """Send the last report in the background. A client that is closing waits a moment for it."""
        if self._sending is not None:
            self._sending.cancel()
            self._sending = None
            total = self.done if why_stopped is None else self.total
            last = self._report(total, state="finished" if why_stopped is None else "stopped", why=why_stopped or "")
            self._session.last_reports.start(self._send(last))

    async def _keep_sending(self) -> None:
        while not self._is_refused:
            await asyncio.sleep(_EVERY_S)
            await self._send(self._report(self.total, state="running", why=""))

    async def _send(self, report: ReportRun) -> None:
        with suppress(Exception):
            try:
                async with asyncio.timeout(_GIVE_UP_S):
                    await self._session.connection.read_once(report)
            except Refused:
                # The server is too old to have the route, or the key may no longer post.
                self._is_refused = True

    def _report(self, total: int | None, *, state: State, why: str) -> ReportRun:
        commonest = self._reasons.most_common(MAX_RUN_FAILURES)
        return ReportRun(
            id=self.id,
            at_ms=self._session.connection.now_ms(),
            queue=self._order.queue,
            kind=self._order.kind,
            name=self.name and _fitting(self.name),
            state=state,
            why=_fitting(why),
            total=total,
            done=max(0, self.done if total is None else min(self.done, total)),
            failed=self._failed,
            failures=tuple(RunFailure(reason, count, self._examples[reason]) for reason, count in commonest),
            checks_bought=self.checks.bought,
            checks_passed=self.checks.checked,
            lies=len(self.checks.liars),
            spent=max(0, self.spent),
            tasks=self._order.noun == "task",
            first_id=self._first_id,
            last_id=self._last_id,
        )


def run_id(session: Session, order: Order, known_by: str) -> str:
    """Every member can read a run's id, so it must not give away what the run is known by."""
    return session.secret.derive(f"id of the run of {order.kind} in {order.queue} with {known_by}")[:8].hex()


def why_stopped(error: BaseException) -> str:
    return "it was interrupted." if not isinstance(error, Exception) else str(error) or type(error).__name__


def _fitting(text: str) -> str:
    """A file's name can hold a lone surrogate, which cannot be sent."""
    text = text if len(text) <= MAX_RUN_TEXT_CHARS else text[: MAX_RUN_TEXT_CHARS - 1] + "…"
    return text.encode(errors="replace").decode()
