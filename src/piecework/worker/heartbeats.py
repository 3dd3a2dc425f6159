"""Telling the market that this worker is alive, what it has started, and what its handlers report."""

import asyncio
import time
from contextlib import suppress
from typing import Final

from msgspec.structs import replace

from piecework.protocol.errors import PieceworkError, Refused
from piecework.protocol.http import BUSY_HEARTBEAT_MS, IDLE_HEARTBEAT_MS, MAX_HOLDERS, REPORT_START_MS
from piecework.protocol.limits import MAX_ACTIVE, MAX_KINDS, SECOND
from piecework.protocol.queries import SendHeartbeat
from piecework.protocol.records import Job
from piecework.worker.held_jobs import HeldJobs
from piecework.worker.link import SMALL_BYTES
from piecework.worker.logs import log
from piecework.worker.pool import Pool, say_stopped
from piecework.worker.watchdog.pulse import Pulse

_NEWS_EVERY_S: Final = 0.5
# This leaves room in a heartbeat for the ids of all that a worker may hold.
_MOST_NEWS_BYTES: Final = 64 * 1024
_FAREWELL_S: Final = 1.0
_WORTH_SAYING_S: Final = 10.0


class Heartbeats:
    """Sends one heartbeat at a time for all of the worker's jobs, and stops those that it no longer holds."""

    def __init__(self, held: HeldJobs, pool: Pool, pulse: Pulse) -> None:
        self._held, self._pool, self._pulse = held, pool, pulse
        self._sent_at = self._repeated_at = float("-inf")
        self._is_sending = self._has_warned = self._has_said_unanswered = False
        self._running: dict[int, Job] = {}
        self._reported: dict[int, Job] = {}
        # The least time that a started job allows between two heartbeats.
        self._allowed_s = float("inf")
        self._has_new_start = False

    def about_me(self) -> SendHeartbeat:
        held, handlers = self._held, self._held.plan.handlers
        return SendHeartbeat(
            queue=held.plan.queue,
            holders=(held.holders.name, *sorted(held.holders.names - {held.holders.name}))[:MAX_HOLDERS],
            kinds=tuple(handlers)[: 10 * MAX_KINDS],
            min_reward=min(held.session.token.to_units(handler.min_reward) for handler in handlers.values()),
            offers=held.plan.offers,
            slots=held.plan.concurrency,
        )

    def look(self) -> None:
        """Called ten times a second. A job that is running at two looks in a row is worth reporting at once."""
        running = {job.id: job for job in (*self._pool.running(), *self._held.delayed())}
        self._has_new_start = any(
            self._running.get(id) is job and self._reported.get(id) is not job for id, job in running.items()
        )
        self._running = running
        self._allowed_s = min((job.heartbeat_ms for job in running.values() if job.heartbeat_ms), default=1e9) / SECOND
        self._pulse.set_started([*running, *(job.id for job in self._held.answers.jobs)])
        if self._is_sending and not self._has_said_unanswered and time.monotonic() > self._sent_at + _WORTH_SAYING_S:
            self._has_said_unanswered = True
            log.warning(
                "The market has not answered for %d s. The worker keeps trying. If the fault is in this machine's "
                "link, a job that has started is slashed once its heartbeat or its deadline has passed.",
                _WORTH_SAYING_S,
            )
        if self._is_sending and time.monotonic() > max(self._sent_at, self._repeated_at) + self._allowed_s / 4:
            self._repeated_at = time.monotonic()
            self._held.background.start(self._repeat())
        self.act()

    async def _repeat(self) -> None:
        """A heartbeat that is lost, or whose reply is, takes longer to time out than a job may allow."""
        with suppress(PieceworkError):
            await self._held.connection.read_once(replace(self.about_me(), started=tuple(self._started())))

    def _started(self) -> dict[int, Job]:
        jobs = (*self._pool.running(), *self._held.delayed(), *self._held.answers.results_owed())
        return {job.id: job for job in jobs[:MAX_ACTIVE]}

    def act(self) -> None:
        if not self._is_sending and time.monotonic() >= self._sent_at + self._interval_s():
            self._is_sending = True
            self._held.background.start(self._send())

    def _interval_s(self) -> float:
        held = self._held
        if held.news.is_awaited:
            return 0
        if self._has_new_start:
            return REPORT_START_MS / SECOND
        usual_s = (BUSY_HEARTBEAT_MS if held.count or held.undelivered else IDLE_HEARTBEAT_MS) / SECOND
        return min(usual_s, self._allowed_s / 5, _NEWS_EVERY_S if held.news.has_any else usual_s)

    async def _send(self) -> None:
        held, self._sent_at, self._has_new_start = self._held, time.monotonic(), False
        started = self._reported = self._started()
        # A heartbeat must not be slow to send, however much a handler logs.
        news = held.news.take(min(_MOST_NEWS_BYTES, max(SMALL_BYTES / 4, held.link.up.bytes_per_s / 4)), started)
        heartbeat = replace(self.about_me(), started=tuple(started), news=news)
        try:
            reply = await held.link.hurry(held.connection.read(heartbeat), self._allowed_s / 4)
        except PieceworkError as error:
            if isinstance(error, Refused) and error.code == "not_allowed":
                # The key's grant has ended, so nothing that the handlers finish could be delivered.
                raise
            if not self._has_warned:
                log.warning("A heartbeat failed: %s", error)
            self._has_warned = True
        else:
            if self._has_said_unanswered:
                self._has_said_unanswered = False
                log.info("The market answers again.")
            held.link.answered_in(time.monotonic() - self._sent_at)
            if lost := [started[id] for id in reply.stop if id in started]:
                # Most of these were simply delivered while the heartbeat was on its way.
                say_stopped(self._pool.drop(lost) + held.drop(lost), set(reply.cancelled))
        held.news.arrived()
        self._is_sending = False
        self.act()

    async def say_farewell(self) -> None:
        with suppress(PieceworkError, TimeoutError):
            await asyncio.wait_for(self._held.connection.read(replace(self.about_me(), leaving=True)), _FAREWELL_S)
