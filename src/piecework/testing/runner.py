"""Running a sandbox's handlers, and moving its clock, for whoever is waiting."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from typing import Any, Final, TypeVar
from weakref import WeakValueDictionary

from piecework.client.errors import ResultTimeout
from piecework.client.sandboxing import Awaited
from piecework.engine.engine import Engine
from piecework.local.loop_thread import LoopThread
from piecework.local.threads import in_thread
from piecework.protocol.queries import ExplainWait
from piecework.protocol.records import Job, Task
from piecework.testing import timeline
from piecework.testing.inline_worker import Call, Finish, InlineWorker
from piecework.testing.sandbox import Sandbox
from piecework.worker.context import async_context
from piecework.worker.logs import log

T = TypeVar("T")

# How often a waiter looks again while the next move is another thread's.
_POLL_S: Final = 0.005


async def _awaiting(awaitable: Awaitable[T]) -> T:
    return await awaitable


class Runner:
    """A handler that waits for jobs of its own runs those in turn, further down the same stack."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.workers: list[InlineWorker] = []
        self._sandbox = sandbox
        # Held while deciding what happens next, and never while a handler runs.
        self._lock = threading.Lock()
        self._calls: set[Call] = set()
        # The market's position and time when there was last nothing to claim. Even an empty claim is logged.
        self._empty_at: tuple[int, ...] = ()
        # For async handlers, when the test has no event loop.
        self._loop = LoopThread("piecework-handlers")
        # The many waits of one `gather` take turns.
        self._turns = WeakValueDictionary[tuple[object, object], asyncio.Lock]()

    def close(self) -> None:
        self._loop.close()
        for worker in self.workers:
            worker.close()

    def work_until(self, future: Future[Any], awaited: Callable[[], Awaited]) -> None:
        while not future.done():
            if not self._step(awaited(), self._finish_aside):
                concurrent.futures.wait([future], _POLL_S)

    async def work_during(self, wait: Coroutine[Any, Any, T], awaited: Callable[[], Awaited]) -> T:
        loop, waiting = asyncio.get_running_loop(), asyncio.ensure_future(wait)
        turn = self._turns.setdefault((loop, async_context.get()), asyncio.Lock())

        def finish(awaitable: Awaitable[Any]) -> Any:
            return asyncio.run_coroutine_threadsafe(_awaiting(awaitable), loop).result()

        try:
            while not waiting.done():
                async with turn:
                    has_moved = waiting.done() or await in_thread(partial(self._step, awaited(), finish))
                if not has_moved:
                    await asyncio.wait([waiting], timeout=_POLL_S)
            return waiting.result()
        finally:
            waiting.cancel()

    def work_through(self, until_ms: int) -> None:
        """Do all that there is to do, at each moment from now to `until_ms`."""
        while True:
            if self._run_next(self._finish_aside):
                continue
            with self._lock:
                if self._crank():
                    continue
                now_ms = self._sandbox.now
                # A review of 0 has passed only a millisecond later.
                is_imminent = self._next_stop(now_ms + 2) == now_ms + 1
                if now_ms >= until_ms and not is_imminent:
                    return
                self._move_towards(max(until_ms, now_ms + 1))

    def _finish_aside(self, awaitable: Awaitable[Any]) -> Any:
        if not self._loop.is_current():
            return self._loop.run(_awaiting(awaitable))
        # An async handler is waiting with the blocking client, and so holds up the usual loop.
        with closing(LoopThread("piecework-handlers")) as other:
            return other.run(_awaiting(awaitable))

    def _ask(self, question: Callable[[Engine], T]) -> T:
        async def ask() -> T:
            return question(self._sandbox._market.node.service().engine)

        return self._sandbox.run(ask())

    def _step(self, awaited: Awaited, finish: Finish) -> bool:
        """Do one thing that brings an answer nearer. False if the answers are there, or are up to another thread."""
        if not self._ask(lambda engine: any(timeline.unanswered(engine.market, awaited))):
            return False
        if self._run_next(finish):
            return True
        with self._lock:
            if any(not call.waits for call in self._calls):
                return False
            return self._crank() or self._pass_time(awaited)

    def _run_next(self, finish: Finish) -> bool:
        with self._lock:
            may_claim = self._moment() != self._empty_at
            for worker in self.workers:
                if call := worker.next_call(may_claim=may_claim):
                    self._calls.add(call)
                    break
            else:
                self._empty_at = self._moment()
                return False
        try:
            worker.run(call, finish)
        finally:
            with self._lock:
                self._calls.discard(call)
                self._empty_at = ()
        return True

    def _moment(self) -> tuple[int, ...]:
        """It differs whenever there may be something new to claim."""
        handlers = sum(len(worker.plan.handlers) for worker in self.workers)
        return self._ask(lambda engine: engine.writer.position), self._sandbox.now, handlers

    def _crank(self) -> bool:
        outcomes = self._sandbox.client("node").send_all(self._ask(timeline.due_now))
        return any(outcome.code is None for outcome in outcomes)

    def _next_stop(self, until_ms: int) -> int:
        return self._ask(lambda engine: timeline.stop_before(engine, until_ms))

    def _move_towards(self, until_ms: int) -> None:
        self._sandbox._clock.catch_up(self._next_stop(until_ms))

    def _pass_time(self, awaited: Awaited) -> bool:
        """Nothing can run now. Go to when something may, or raise if that is never."""

        def holding_up(engine: Engine) -> list[Job | Task]:
            return timeline.with_earlier_jobs(engine.market, timeline.unanswered(engine.market, awaited))

        work, running = self._ask(holding_up), {job.id for call in self._calls for job, _ in call.works}
        jobs = [each for each in work if isinstance(each, Job)]
        if not work or any(job.id in running for job in jobs):
            return False
        # Another thread may have posted since the last claim.
        if self._moment() != self._empty_at:
            return True
        if (until_ms := self._ask(lambda engine: timeline.next_change(engine, work))) is None:
            stuck = next((job for job in jobs if job.state == "open" and not job.waiting_for), work[0])
            raise ResultTimeout(self._why_never(stuck))
        for job in jobs:
            if job.state == "submitted" and job.review_ms and job.due_ms < until_ms:
                log.warning("Skipping ahead to the end of job %d's review. Post it with review=0.", job.id)
        self._move_towards(until_ms)
        return True

    def _why_never(self, job: Job | Task) -> str:
        start = f"job {job.id} can never start in this sandbox"
        plans = [worker.plan for worker in self.workers if worker.plan.queue == job.queue]
        if not any(job.kind in plan.handlers for plan in plans):
            return f"{start}: no worker in queue {job.queue} has a handler for {job.kind!r}. Call add(worker)."
        for worker in self.workers:
            worker.send_news([])
        return f"{start}: {self._sandbox.client('operator').read(ExplainWait(job=job.id)).message}"
