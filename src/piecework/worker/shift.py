"""One run of a worker, from connecting to leaving."""

import asyncio
import inspect
import time
from contextlib import AsyncExitStack, suppress
from typing import Final

from piecework.client.connection import Connection
from piecework.client.session import Session
from piecework.protocol.replies import Records
from piecework.worker.bidder import Bidder
from piecework.worker.courier import Courier
from piecework.worker.crew import Crew
from piecework.worker.desk import Desk
from piecework.worker.guard import BlockedTooLong, Guard
from piecework.worker.holders import Holders, held_by
from piecework.worker.plan import Plan
from piecework.worker.processes import code_for_children
from piecework.worker.stake import Stake
from piecework.worker.voice import log

_LOOK_S: Final = 0.1
# How long a worker with nothing left to run waits for a market that does not answer.
_FAREWELL_S: Final = 5.0
_QUIET_START_S: Final = 2.0
# A claim that a process sent just before it died can commit after its successor's first look.
_SECOND_LOOK_S: Final = 2.0


class Shift:
    _desk: Desk

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._loop = asyncio.get_running_loop()
        self._nudged = asyncio.Event()
        self._guard = Guard()
        self._is_open = self._is_working = False
        # None until it is told to stop.
        self._leave_at: float | None = None

    def stop(self, grace_s: float) -> None:
        """Take no more work, and after `grace_s` give back what is left. Any thread or signal handler may call it."""
        leave_at = time.monotonic() + grace_s
        self._leave_at = leave_at if self._leave_at is None else min(self._leave_at, leave_at)
        self._guard.pulse.leave_at[0] = self._leave_at
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._nudged.set)

    async def run(self) -> None:
        async with AsyncExitStack() as self._cleanup:
            self._cleanup.callback(self._guard.close)
            code = code_for_children(self._plan)
            if await self._unless_stopped(asyncio.create_task(self._open(code))):
                try:
                    await self._watch()
                except asyncio.CancelledError:
                    self.stop(0)
                    await self._watch()
                    raise
                if self._desk.failure is not None:
                    raise self._desk.failure

    async def _unless_stopped(self, opening: asyncio.Task[None]) -> bool:
        try:
            while not opening.done() and self._leave_at is None:
                await asyncio.wait([opening], timeout=_LOOK_S)
        finally:
            opening.cancel()
            await asyncio.wait([opening])
        return not opening.cancelled() and opening.result() is None

    async def _open(self, code: bytes | None) -> None:
        plan, cleanup = self._plan, self._cleanup
        notice = self._loop.call_later(
            _QUIET_START_S, log.warning, "Waiting for the market to answer. Is `piecework serve` running?"
        )
        try:
            session = Session(await Connection.open(plan.url, plan.key, patience_s=float("inf")))
        finally:
            notice.cancel()
        cleanup.push_async_callback(session.close)
        holders = Holders(session.connection, plan.queue)
        cleanup.callback(holders.release)
        desk = self._desk = Desk(plan, session, holders, self._act)
        stake = Stake(plan, session)
        self._courier, self._bidder = Courier(desk, stake), Bidder(desk, stake)
        await stake.enrol()
        self._crew = Crew(desk, code, self._guard.pulse.running, giving_back_is_free=not stake.terms.fail_slash_bps)
        cleanup.push_async_callback(self._close)
        self._adopted: set[int] = set()
        await self._adopt()
        self._is_open = True
        desk.spawn(self._start_lanes())
        if self._bidder.kinds:
            desk.spawn(self._bidder.follow())
        if holders.inherited:
            desk.spawn(self._adopt_again())

    async def _start_lanes(self) -> None:
        if self._plan.functions(asynchronous=True):
            self._guard.post(self._desk)
            with suppress(BlockedTooLong):
                for setup in self._plan.setups:
                    if inspect.isawaitable(outcome := self._guard.set_up(setup)):
                        await outcome
        if not (self._desk.is_leaving or self._guard.pulse.must_leave):
            self._crew.start()

    async def _adopt(self) -> set[str | None]:
        """Take over what dead processes held. Returns the names of those that held something."""
        desk = self._desk
        if not desk.holders.inherited:
            return set()
        held = await held_by(desk.connection, self._plan.queue, desk.holders.inherited)
        if jobs := [job for job in held if job.id not in self._adopted]:
            log.info("Resuming %d jobs and bids of a process that died.", len(jobs))
            self._adopted |= {job.id for job in jobs}
            self._bidder.adopt(job for job in jobs if job.state == "open")
            desk.take_any(desk.ours(jobs), Records())
        return {job.holder for job in held}

    async def _adopt_again(self) -> None:
        await asyncio.sleep(_SECOND_LOOK_S)
        self._desk.holders.forget(self._desk.holders.inherited - await self._adopt())

    def _act(self) -> None:
        if not self._is_open:
            return
        desk, courier, bidder, crew = self._desk, self._courier, self._bidder, self._crew
        if not self._is_working and crew.is_up:
            self._is_working = True
            log.info("Working on %s, %d at a time.", ", ".join(self._plan.handlers), self._plan.concurrency)
        may_take = self._is_working and desk.wants_work
        if bidder.kinds or bidder.seats:
            taken = desk.held + courier.asked
            bidder.act(taken, taken + courier.undelivered, may_bid=may_take)
        courier.act(bidder.seats, may_claim=may_take and not crew.is_down)
        if desk.is_draining and self._is_done:
            self._nudged.set()

    @property
    def _is_done(self) -> bool:
        return not (self._desk.held or self._bidder.seats) and self._courier.is_quiet

    async def _watch(self) -> None:
        desk, farewell_at = self._desk, float("inf")
        while True:
            now = time.monotonic()
            self._guard.beat()
            self._obey(now)
            self._crew.look()
            desk.changed()
            if desk.is_draining and self._is_done:
                desk.holders.forget(desk.holders.names)
                log.info("Stopped. The stake stays in the queue until you run: piecework stake deregister")
                return
            # Finished results are worth waiting for, for as long as the user lets the worker drain.
            is_through = desk.is_leaving or (desk.is_draining and not (desk.held or self._courier.undelivered))
            farewell_at = min(farewell_at, now + _FAREWELL_S) if is_through else float("inf")
            if now > farewell_at:
                log.warning("The market does not answer. Start the worker again soon, to resume what it may hold.")
                return
            self._nudged.clear()
            timer = self._loop.call_later(_LOOK_S, self._nudged.set)
            await self._nudged.wait()
            timer.cancel()

    def _obey(self, now: float) -> None:
        desk = self._desk
        if desk.failure is not None:
            self._leave_at = now
        if self._leave_at is None:
            return
        if not desk.is_draining:
            desk.is_draining = True
            if desk.held and now < self._leave_at:
                log.info("Draining: finishing %d jobs. Signal again to give them back.", desk.held)
        if now >= self._leave_at and not desk.is_leaving:
            desk.is_leaving = True
            self._crew.dismiss()
            desk.give_back_all()

    async def _close(self) -> None:
        self._is_open = False
        await self._crew.close()
        if tasks := list(self._desk.tasks):
            for task in tasks:
                task.cancel()
            # A handler may refuse to be cancelled.
            await asyncio.wait(tasks, timeout=1)
