"""The worker that users program against."""

import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from typing import TYPE_CHECKING, Any, Final, TypeVar

from piecework.local import rerun
from piecework.protocol.errors import PieceworkError, Refused
from piecework.protocol.limits import MAX_ACTIVE, SECOND
from piecework.protocol.transactions import build
from piecework.protocol.units import Seconds, Tokens, to_ms
from piecework.worker.context import ThisProcess
from piecework.worker.logs import log_to_stderr_by_default
from piecework.worker.plan import DEFAULT_CACHE_GB, DEFAULT_GRACE_S, Handler, Plan, Pricer, jobs_a_second
from piecework.worker.processes.fresh import serve_if_ordered
from piecework.worker.processes.launcher import Launcher
from piecework.worker.signals import stop_on_signals

if TYPE_CHECKING:
    from piecework.client.connection import Location
    from piecework.local.home import KeySource
    from piecework.worker.runtime import Runtime

F = TypeVar("F", bound=Callable[..., Any])

_MOST_IN_BATCH: Final = 1000


def _calling_module() -> str:
    return str(sys._getframe(2).f_globals.get("__name__"))


class _Setting:
    """An argument of `Worker` as an attribute, which can be set until the worker runs."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, worker: "Worker | None", owner: type) -> Any:
        return self if worker is None else getattr(worker.plan, self._name)

    def __set__(self, worker: "Worker", value: Any) -> None:
        if worker._runtime is not None:
            raise PieceworkError(f"this worker is running, so it is too late to set its {self._name}.")
        setattr(worker.plan, self._name, value)


class Worker:
    """Stakes in a queue, and runs its handlers on the jobs that it claims and the tasks that it wins."""

    stake, concurrency, queue, url, key, max_active, cache_gb = (_Setting() for _ in range(7))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("grace", "avoid", "offers"):
            raise AttributeError(f"setting {name} would change nothing. Write: piecework.Worker({name}=...)")
        super().__setattr__(name, value)

    def __init__(
        self,
        *,
        stake: Tokens | None = None,
        concurrency: int = 1,
        queue: str = "default",
        url: "Location | None" = None,
        key: "KeySource | None" = None,
        max_active: int | None = None,
        grace: Seconds = DEFAULT_GRACE_S,
        avoid: Collection[str] = (),
        offers: Mapping[str, str | float] | None = None,
        cache_gb: float = DEFAULT_CACHE_GB,
    ) -> None:
        """`stake` is used only to register, and is twice the queue's minimum by default.

        `max_active` fixes the key's limit, which is otherwise raised as needed. `grace` is how long SIGTERM drains.
        `avoid` has the creators whose work it never takes, as addresses or as the names of members or local keys.
        `offers` says what this machine has, for jobs with needs. `cache_gb` bounds the downloaded files that it keeps.
        """
        module, grace_s = _calling_module(), to_ms(grace) / SECOND
        self.plan = Plan(stake, concurrency, queue, url, key, max_active, grace_s, module, module == "__main__")
        self.plan.add_avoided(avoid)
        self.plan.add_offers(offers or {})
        self.plan.cache_gb = cache_gb
        self._runtime: Runtime | None = None

    def handler(
        self,
        kind: str,
        *,
        min_reward: Tokens = 0,
        bid: Tokens | Pricer | None = None,
        batch: int | None = None,
        rate: str | float | None = None,
    ) -> Callable[[F], F]:
        """Run the decorated function, plain or async, on the payload of each job of this kind.

        With `bid`, a price or a function from a task to a price or None, it joins auctions as well.
        With `batch` it takes a list of up to that many payloads, and returns a result for each.
        `rate`, such as "10/s", limits how many jobs this process starts.
        """
        if not isinstance(kind, str):
            raise TypeError('a handler needs its kind: @worker.handler("KIND")')
        try:
            build("claim_job", {"queue": "default", "kinds": [kind]})
        except Refused:
            raise Refused("invalid", f"{kind!r} cannot name a kind. Use up to 64 letters, digits and _.:/-") from None
        if batch is not None and (type(batch) is not int or not 1 <= batch <= _MOST_IN_BATCH):
            raise Refused("invalid", f"batch is a whole number from 1 to {_MOST_IN_BATCH:,}, not {batch!r}.")
        most_a_second = None if rate is None else jobs_a_second(rate)

        def register(function: F) -> F:
            if kind in self.plan.handlers:
                raise PieceworkError(f"this worker has a handler for {kind!r} already.")
            self.plan.handlers[kind] = Handler(function, min_reward, bid, batch, most_a_second)
            return function

        return register

    def setup(self, function: F) -> F:
        """Run the decorated function before any claim, once in each process that runs handlers."""
        self.plan.setups.append(function)
        return function

    def run(self) -> None:
        """Work until a signal or `stop`. Then return."""
        if self._is_not_meant_to_start():
            return
        import asyncio

        import uvloop

        from piecework.worker.event_loop import EventLoop

        if asyncio._get_running_loop() is not None:
            raise PieceworkError("an event loop is running here, as in a notebook. Write: await worker.run_async()")
        self.plan.is_in_script |= _calling_module() == "__main__"
        with self._launcher() as launcher:
            uvloop.run(self._work(launcher, pass_on_signals=False), loop_factory=EventLoop)

    async def run_async(self) -> None:
        """Work on the caller's event loop. Cancelling it gives every job back."""
        if not self._is_not_meant_to_start():
            with self._launcher() as launcher:
                await self._work(launcher, pass_on_signals=True)

    def stop(self, grace: Seconds | None = None) -> None:
        """Take no more work, finish what is held, and make `run` return. After `grace` the rest is given back."""
        if self._runtime is not None:
            self._runtime.stop(float("inf") if grace is None else to_ms(grace) / SECOND)

    def _is_not_meant_to_start(self) -> bool:
        """Whether the user's code is being run only to define its handlers. In their process, this never returns."""
        if ThisProcess.is_loading:
            return True
        serve_if_ordered(self.plan.number, self.plan.code())
        return rerun.is_repeating()

    def _launcher(self) -> AbstractContextManager[Launcher | None]:
        self._require_runnable()
        log_to_stderr_by_default()
        return closing(Launcher(self.plan)) if self.plan.functions(asynchronous=False) else nullcontext()

    async def _work(self, launcher: Launcher | None, *, pass_on_signals: bool) -> None:
        # The client is slow to load, and handlers' processes have no use for it.
        from piecework.worker.runtime import Runtime

        self._runtime = Runtime(self.plan, launcher)
        try:
            with stop_on_signals(self._runtime.stop, self.plan.grace_s, pass_on=pass_on_signals):
                await self._runtime.run()
        finally:
            self._runtime = None

    def _require_runnable(self) -> None:
        if self._runtime is not None:
            raise PieceworkError("this worker is running already.")
        self.plan.require_handlers()
        for name, value in (("concurrency", self.plan.concurrency), ("max_active", self.plan.max_active)):
            if value is not None and (type(value) is not int or not 1 <= value <= MAX_ACTIVE):
                raise Refused("invalid", f"{name} is a whole number from 1 to {MAX_ACTIVE:,}, not {value!r}.")
        if not 0 <= self.plan.cache_gb < float("inf"):
            raise Refused("invalid", f"cache_gb is a number of gigabytes, not {self.plan.cache_gb!r}.")
