"""A sandbox with money, a queue and inline workers, which takes the place of every market while it is open."""

import os
import tempfile
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from datetime import datetime
from typing import TYPE_CHECKING, Any, Final, TypeVar
from unittest import mock

from piecework.client import sandboxing
from piecework.client.blocking import Job, Market
from piecework.client.job import AsyncJob
from piecework.client.local import LocalTransport
from piecework.client.news import Progress
from piecework.client.options import DEFAULT_QUEUE
from piecework.client.transport import Request, Transport
from piecework.local.home import KeySource
from piecework.local.threads import in_thread
from piecework.protocol.errors import PieceworkError, Refused
from piecework.protocol.keys import Key
from piecework.protocol.limits import MAX_ACTIVE
from piecework.protocol.units import Seconds, Tokens, to_ms
from piecework.testing.inline_worker import InlineWorker
from piecework.testing.runner import Runner
from piecework.testing.sandbox import Sandbox

if TYPE_CHECKING:
    from piecework.worker.worker import Worker

T = TypeVar("T")

# Enough for a full batch of jobs with any reward, since each claim binds a share of the stake.
_WORKER_STAKE: Final = 10**12


class FundedSandbox(Sandbox):
    """Runs the handlers of `workers` whenever the test waits for a result.

    `funds` is each key's first balance, `start` is what the clock shows, and `terms` are those of `create_queue`.
    """

    def __init__(self, *workers: "Worker", funds: Tokens = 1000, start: datetime | None = None, **terms: Any) -> None:
        if sandboxing.Active.sandbox is not None:
            raise PieceworkError("a funded sandbox is open already. Close it first.")
        self._funds, self._terms = funds, {"retry_backoff_ms": 0, "min_timeout_ms": 1, **terms}
        self._queues: set[str] = set()
        self._progress: dict[int, list[Progress]] = {}
        self._admitting = threading.Lock()
        self.is_closed = False
        with ExitStack() as self._cleanup:
            home = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="piecework-sandbox-"))
            self._set_variable("PIECEWORK_HOME", home)
            super().__init__(start_ms=to_ms(start.timestamp() if start else time.time()))
            self._cleanup.callback(self._close_market)
            for name, value in (("PIECEWORK_URL", self.url), ("PIECEWORK_KEY", "default"), (sandboxing.VARIABLE, "1")):
                self._set_variable(name, value)
            self._cleanup.enter_context(mock.patch.object(sandboxing.Active, "sandbox", self))
            self._runner = Runner(self)
            self._cleanup.callback(self._runner.close)
            self.add_queue(DEFAULT_QUEUE)
            for worker in workers:
                self.add(worker)
            self._cleanup = self._cleanup.pop_all()

    def _set_variable(self, name: str, value: str) -> None:
        def restore(before: str | None) -> None:
            os.environ.pop(name, None)
            os.environ.update({} if before is None else {name: before})

        self._cleanup.callback(restore, os.environ.get(name))
        os.environ[name] = value

    def close(self) -> None:
        self._cleanup.close()

    def _close_market(self) -> None:
        try:
            super().close()
        finally:
            self.is_closed = True

    @property
    def market(self) -> Market:
        """The client of the key that `piecework.connect()` uses."""
        return self.client("default")

    def client(self, name: str) -> Market:
        """The client of `name`, which is funded on first use unless its key was granted."""
        if name not in self._clients:
            self._admit(self.key(name), name)
        return super().client(name)

    def add_queue(self, name: str) -> None:
        """A worker's queue is made for it. This is for a queue that no worker serves."""
        if name not in self._queues:
            operator = self.client("operator")
            operator.send("create_queue", **{"queue": name, "arbiters": [operator.address], **self._terms})
            self._queues.add(name)

    def add(self, worker: "Worker") -> None:
        """Run this worker's handlers, for the account "worker". Its URL, key and stake are not used."""
        plan, client = worker.plan, self.client("worker")
        self.add_queue(plan.queue)
        if all(each.plan.queue != plan.queue for each in self._runner.workers):
            operator = self.client("operator")
            operator.send("mint", to=client.address, amount=_WORKER_STAKE)
            operator.send("set_access", queue=plan.queue, worker=client.address, allowed=True)
            client.send("register_worker", queue=plan.queue, stake=_WORKER_STAKE, max_active=MAX_ACTIVE)
        self._runner.workers.append(InlineWorker(plan, client, self._market.thread, self._progress))

    def drain(self) -> None:
        """Run every job that can run now, with its retries and the jobs that it leads to."""
        self._runner.work_through(self.now)

    def advance(self, by: Seconds = 0, *, ms: int = 0) -> None:
        """Let time pass. Schedules fire, reviews end and jobs run, each at its own moment."""
        self._runner.work_through(self.now + to_ms(by) + ms)

    def progress(self, job: Job | AsyncJob) -> list[Progress]:
        """All the progress that the job's handler has reported."""
        return list(self._progress.get(job.id, ()))

    # What clients call

    async def enter(self, key: KeySource | None) -> tuple[Transport, Key]:
        """A key's name or path stands for a key of the sandbox, so no key file is read."""
        name = None if isinstance(key, Key) else os.fspath(key or "default")
        known = key if isinstance(key, Key) else self.key(name or "")
        await in_thread(lambda: self._admit(known, name))
        return _Transport(self), known

    def _admit(self, key: Key, name: str | None) -> None:
        if key.address in (self.key("operator").address, self.key("node").address):
            return
        with self._admitting:
            operator = self.client("operator")
            identity = self.run(operator._inner.session.connection.identity_of(key))
            if not (identity.member or identity.ended):
                operator.mint(key.address, self._funds)
                # Not every key's name can be a member's.
                with suppress(Refused):
                    operator.send("name_member", member=key.address, name=name)

    def work_until(self, future: Future[Any], awaited: Callable[[], sandboxing.Awaited]) -> None:
        self._runner.work_until(future, awaited)

    async def work_during(self, wait: Coroutine[Any, Any, T], awaited: Callable[[], sandboxing.Awaited]) -> T:
        return await self._runner.work_during(wait, awaited)


class _Transport(LocalTransport):
    """It does not keep the market open, since the code under test may never close its client."""

    def __init__(self, sandbox: FundedSandbox) -> None:
        self._sandbox, self._market = sandbox, sandbox._market

    async def exchange(self, request: Request, token: str | None, seen: int) -> bytes:
        if self._sandbox.is_closed:
            raise PieceworkError(
                "this client belongs to a sandbox that is closed. Clear any cache that holds it between tests."
            )
        return await super().exchange(request, token, seen)

    async def close(self) -> None:
        """There is nothing of its own to close."""
