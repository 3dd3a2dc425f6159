"""The worker that users program against."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from piecework.protocol.errors import PieceworkError, Refused
from piecework.protocol.limits import MAX_ACTIVE, SECOND
from piecework.protocol.transactions import build
from piecework.protocol.units import Seconds, Tokens, to_ms
from piecework.worker.context import ThisProcess
from piecework.worker.plan import Handler, Plan, Pricer
from piecework.worker.signals import stop_on_signals
from piecework.worker.voice import be_heard

if TYPE_CHECKING:
    from piecework.client.connection import Location
    from piecework.local.home import KeySource
    from piecework.worker.shift import Shift

F = TypeVar("F", bound=Callable[..., Any])


class Worker:
    """Stakes in a queue, and runs its handlers on the jobs that it claims and the tasks that it wins."""

    def __init__(
        self,
        *,
        stake: Tokens | None = None,
        concurrency: int = 1,
        queue: str = "default",
        url: "Location | None" = None,
        key: "KeySource | None" = None,
        max_active: int | None = None,
        grace: Seconds = 8,
    ) -> None:
        """`stake` is used only to register, and is twice the queue's minimum by default.

        `max_active` fixes the key's limit, which is otherwise raised as needed. `grace` is how long SIGTERM drains.
        """
        self.plan = Plan(stake, concurrency, queue, url, key, max_active, to_ms(grace) / SECOND)
        self._shift: Shift | None = None

    def handler(self, kind: str, *, min_reward: Tokens = 0, bid: Tokens | Pricer | None = None) -> Callable[[F], F]:
        """Run the decorated function, plain or async, on the payload of each job of this kind.

        With `bid`, a price or a function from a task to a price or None, it joins auctions as well.
        """
        if not isinstance(kind, str):
            raise TypeError('a handler needs its kind: @worker.handler("KIND")')
        try:
            build("claim_job", {"queue": "default", "kinds": [kind]})
        except Refused:
            raise Refused("invalid", f"{kind!r} cannot name a kind. Use up to 64 letters, digits and _.:/-") from None

        def register(function: F) -> F:
            if kind in self.plan.handlers:
                raise PieceworkError(f"this worker has a handler for {kind!r} already.")
            self.plan.handlers[kind] = Handler(function, min_reward, bid)
            return function

        return register

    def setup(self, function: F) -> F:
        """Run the decorated function before any claim, once in each process that runs handlers."""
        self.plan.setups.append(function)
        return function

    def run(self) -> None:
        """Work until a signal or `stop`. Then return."""
        if ThisProcess.is_loading:
            return
        import uvloop

        uvloop.run(self._work(pass_on_signals=False))

    async def run_async(self) -> None:
        """Work on the caller's event loop. Cancelling it gives every job back."""
        if not ThisProcess.is_loading:
            await self._work(pass_on_signals=True)

    def stop(self, grace: Seconds | None = None) -> None:
        """Take no more work, finish what is held, and make `run` return. After `grace` the rest is given back."""
        if self._shift is not None:
            self._shift.stop(float("inf") if grace is None else to_ms(grace) / SECOND)

    def __getstate__(self) -> dict[str, Any]:
        """A handler that names its worker takes it along to its process."""
        return vars(self) | {"_shift": None}

    async def _work(self, *, pass_on_signals: bool) -> None:
        # A handler's process imports the user's module, and has no use for the client.
        from piecework.worker.shift import Shift

        self._require_runnable()
        be_heard()
        self._shift = Shift(self.plan)
        try:
            with stop_on_signals(self._shift.stop, self.plan.grace_s, pass_on=pass_on_signals):
                await self._shift.run()
        finally:
            self._shift = None

    def _require_runnable(self) -> None:
        if self._shift is not None:
            raise PieceworkError("this worker is running already.")
        if not self.plan.handlers:
            raise PieceworkError('this worker has no handler. Add one with @worker.handler("KIND").')
        for name, value in (("concurrency", self.plan.concurrency), ("max_active", self.plan.max_active)):
            if value is not None and (type(value) is not int or not 1 <= value <= MAX_ACTIVE):
                raise Refused("invalid", f"{name} is a whole number from 1 to {MAX_ACTIVE:,}, not {value!r}.")
