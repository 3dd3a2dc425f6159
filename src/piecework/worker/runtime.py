"""The life of a worker, from connecting to leaving."""

import asyncio
import inspect
import time
from contextlib import AsyncExitStack, suppress
from contextvars import copy_context
from typing import Final

from piecework.client.background import Background
from piecework.protocol.replies import Records
from piecework.worker.bidder import Bidder
from piecework.worker.capacity import Capacity
from piecework.worker.claims import Claims
from piecework.worker.connecting import open_session
from piecework.worker.disputers import Disputers
from piecework.worker.grant import raise_before_expiry, require_right
from piecework.worker.heartbeats import Heartbeats
from piecework.worker.held_jobs import HeldJobs
from piecework.worker.holders import Holders, held_by
from piecework.worker.logs import log
from piecework.worker.plan import Plan
from piecework.worker.pool import Pool
from piecework.worker.processes.launcher import Launcher
from piecework.worker.stake import Stake
from piecework.worker.sub_jobs import SubJobs
from piecework.worker.watchdog.watchdog import BlockedTooLong, Watchdog

_LOOK_S: Final = 0.1
# How long a worker with nothing left to run waits for a market that does not answer.
_LAST_CONTACT_S: Final = 5.0
# A claim that a process sent just before it died can commit after its successor's first look.
_SECOND_LOOK_S: Final = 2.0
_SHORTEST_EXIT_S: Final = 2.0


class Runtime:
    """Builds a running worker's parts, tells them when to act, and decides when to stop.

    Stopping has two stages. While it is draining, the worker takes nothing new. Once it is leaving, it gives back
    what it still holds.
    """

    _held: HeldJobs

    def __init__(self, plan: Plan, launcher: Launcher | None) -> None:
        self._plan, self._launcher = plan, launcher
        self._loop = asyncio.get_running_loop()
        self._woken = asyncio.Event()
        self._watchdog = Watchdog()
        self._background = Background(self._fail)
        self._failure: BaseException | None = None
        self._is_open = self._is_working = self._is_draining = self._is_leaving = False
        # None until it is told to stop.
        self._leave_at: float | None = None

    def stop(self, grace_s: float) -> None:
        """Take no more work, and after `grace_s` give back what is left. Any thread or signal handler may call it."""
        leave_at = time.monotonic() + grace_s
        self._leave_at = leave_at if self._leave_at is None else min(self._leave_at, leave_at)
        self._watchdog.pulse.leave_at[0] = self._leave_at
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._woken.set)

    def _fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self.stop(0)

    async def run(self) -> None:
        async with AsyncExitStack() as self._cleanup:
            self._cleanup.callback(self._watchdog.close)
            if await self._unless_stopped(asyncio.create_task(self._open())):
                try:
                    await self._supervise()
                except asyncio.CancelledError:
                    self.stop(0)
                    await self._supervise()
                    raise
            if self._failure is not None:
                raise self._failure

    async def _unless_stopped(self, opening: asyncio.Task[None]) -> bool:
        try:
            while not opening.done() and self._leave_at is None:
                await asyncio.wait([opening], timeout=_LOOK_S)
        finally:
            opening.cancel()
            await asyncio.wait([opening])
        return not opening.cancelled() and opening.result() is None

    async def _open(self) -> None:
        plan, cleanup = self._plan, self._cleanup
        session = await open_session(plan)
        cleanup.push_async_callback(session.close)
        await require_right(session.connection, "work")
        await session.names.load()
        avoid = await session.names.addresses_of(plan.avoid, "avoid")
        holders = Holders(session.connection, plan.queue)
        cleanup.callback(holders.release)
        disputers = Disputers(session.connection, plan.queue, await session.terms(plan.queue), holders.folder)
        held = self._held = HeldJobs(plan, session, holders, disputers, avoid, self._background, self._act)
        cleanup.push_async_callback(held.files.close)
        capacity, stake = Capacity(plan, held), Stake(plan, session)
        self._capacity, self._claims = capacity, Claims(held, capacity, stake)
        self._bidder, self._sub_jobs = Bidder(held, capacity, stake), SubJobs(held, capacity, stake)
        await stake.enrol()
        await disputers.look()
        cleanup.callback(disputers.save)
        self._pool = Pool(
            held, capacity, self._launcher, self._watchdog, failing_is_free=not stake.terms.fail_slash_bps
        )
        self._heartbeats = Heartbeats(held, self._pool, self._watchdog.pulse)
        cleanup.push_async_callback(self._close)
        self._adopted: set[int] = set()
        await self._adopt()
        self._is_open = True
        self._background.start(self._start_slots())
        self._background.start(disputers.follow(stake.say_if_slashed))
        self._background.start(raise_before_expiry(session.connection))
        if self._bidder.kinds:
            self._background.start(self._bidder.follow())
        if holders.inherited:
            self._background.start(self._adopt_again())

    async def _start_slots(self) -> None:
        if self._plan.functions(asynchronous=True):
            self._watchdog.start(self._plan, self._held.connection, self._heartbeats.about_me())
            with suppress(BlockedTooLong):
                for setup in self._plan.setups:
                    if inspect.isawaitable(outcome := self._watchdog.set_up(setup)):
                        await outcome
        if not (self._is_leaving or self._watchdog.pulse.must_leave):
            self._pool.start(copy_context())

    async def _adopt(self) -> set[str | None]:
        """Take over what dead processes held. Returns the names of those that held something."""
        held = self._held
        if not held.holders.inherited:
            return set()
        found = await held_by(held.connection, self._plan.queue, held.holders.inherited)
        if jobs := [job for job in found if job.id not in self._adopted]:
            log.info("Resuming %d jobs and bids of a process that died.", len(jobs))
            self._adopted |= {job.id for job in jobs}
            self._bidder.adopt(job for job in jobs if job.state == "open")
            held.take_any(held.ours(jobs), Records())
        return {job.holder for job in found}

    async def _adopt_again(self) -> None:
        await asyncio.sleep(_SECOND_LOOK_S)
        self._held.holders.forget(self._held.holders.inherited - await self._adopt())

    def _act(self) -> None:
        if not self._is_open:
            return
        if not self._is_working and self._pool.is_up:
            self._is_working = True
            log.info("Working on %s, %d at a time.", ", ".join(self._plan.handlers), self._plan.concurrency)
        if self._watchdog.pulse.has_released[0]:
            self._watchdog.pulse.has_released[0] = 0
            self._held.doubt_waiting()
        if self._held.news.by_job:
            self._heartbeats.act()
        may_take = self._is_working and not self._is_draining
        self._bidder.act(keep_bids=not self._is_draining, may_bid=may_take)
        # A handler that waits for other jobs cannot finish without them, so draining does not stop their claims.
        self._claims.act(may_claim=(may_take or bool(self._held.waiters)) and not self._pool.is_down)
        if self._held.waiters:
            self._sub_jobs.act()
            self._pool.add_slot_if_lent()
        if self._is_drained:
            self._woken.set()

    @property
    def _is_drained(self) -> bool:
        return (
            self._is_draining and self._capacity.is_unused and self._claims.is_quiet and not self._sub_jobs.is_claiming
        )

    async def _supervise(self) -> None:
        held, give_up_at = self._held, float("inf")
        while True:
            now = time.monotonic()
            self._watchdog.beat()
            self._advance_stop(now)
            self._pool.look()
            self._heartbeats.look()
            held.changed()
            if self._is_drained:
                await self._heartbeats.say_farewell()
                held.holders.forget(held.holders.names)
                who = "you run" if held.connection.identity.grant is None else "its owner runs"
                log.info("Stopped. The stake stays in the queue until %s: piecework stake deregister", who)
                return
            # Finished results are worth waiting for, for as long as the user lets the worker drain.
            is_through = self._is_leaving or (self._is_draining and not (held.count or held.undelivered))
            give_up_at = min(give_up_at, now + _LAST_CONTACT_S) if is_through else float("inf")
            if now > give_up_at:
                log.warning("The market does not answer. Start the worker again soon, to resume what it may hold.")
                return
            self._woken.clear()
            timer = self._loop.call_later(_LOOK_S, self._woken.set)
            await self._woken.wait()
            timer.cancel()

    def _advance_stop(self, now: float) -> None:
        if self._leave_at is None:
            return
        if not self._is_draining:
            self._is_draining = self._capacity.is_draining = True
            if (jobs := self._held.count + self._held.undelivered) and now < self._leave_at:
                log.info("Draining: finishing %d jobs. Signal again to give them back.", jobs)
        if now >= self._leave_at and not self._is_leaving:
            self._is_leaving = True
            self._pool.dismiss()
            self._held.close()

    async def _close(self) -> None:
        self._is_open = False
        # A further signal brings this forward.
        self._leave_at = time.monotonic() + max(self._plan.grace_s, _SHORTEST_EXIT_S)
        await self._pool.close(lambda: time.monotonic() < (self._leave_at or 0))
        # A handler may refuse to be cancelled.
        with suppress(TimeoutError):
            await asyncio.wait_for(self._background.cancel(), timeout=1)
