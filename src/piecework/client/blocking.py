"""The blocking client: the asynchronous one, on a thread of its own."""

import functools
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterable
from contextlib import suppress
from decimal import Decimal
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, Unpack, overload

from piecework.client.agreement import Same
from piecework.client.connection import DEFAULT_PATIENCE_S, Location
from piecework.client.handle import Handle, as_type
from piecework.client.job import AsyncJob
from piecework.client.map.intake import Intake, source_of
from piecework.client.market import AsyncMarket, as_list
from piecework.client.names import Names
from piecework.client.news import Progress
from piecework.client.options import JobOptions, MapJobOptions, MapTaskOptions, TaskOptions
from piecework.client.sandboxing import Awaited
from piecework.client.session import Session
from piecework.client.task import AsyncTask, Bid
from piecework.local import waits
from piecework.local.exits import unclosed
from piecework.local.home import KeySource
from piecework.local.loop_thread import LoopThread
from piecework.protocol.paging import Page
from piecework.protocol.queries import Query
from piecework.protocol.records import TERMINAL, Genesis, JobState, TaskState
from piecework.protocol.replies import Changes, Reply
from piecework.protocol.units import Seconds, Token, Tokens, to_ms

A = TypeVar("A")
H = TypeVar("H", AsyncJob, AsyncTask)
P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R", bound=Reply)


class _Front(Generic[A]):
    __slots__ = ("_inner", "_thread")

    def __init__(self, inner: A, thread: LoopThread) -> None:
        self._inner = inner
        self._thread = thread

    def __repr__(self) -> str:
        return repr(self._inner)

    def _wait(self, session: Session, wait: Coroutine[Any, Any, T], awaited: Callable[[], Awaited]) -> T:
        """Like `Session.wait_for_work`, on the caller's thread."""
        with waits.for_jobs():
            if (sandbox := session.connection.sandbox) is None:
                return self._thread.run(wait)
            future = self._thread.submit(wait)
            try:
                sandbox.work_until(future, awaited)
                return future.result()
            finally:
                future.cancel()

    def _each(self, stream: AsyncGenerator[T, None]) -> Generator[T, None, None]:
        with suppress(StopAsyncIteration):
            while True:
                yield self._thread.run(stream.asend(None))


def _blocking(method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(method)
    def call(front: _Front[Any], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return front._thread.run(method(front._inner, *args, **kwargs))

    return call


class _Handle(_Front[H]):
    __slots__ = ()

    @property
    def id(self) -> int:
        return self._inner.id

    @property
    def kind(self) -> str:
        return self._inner.kind

    @property
    def payload(self) -> Any:
        return self._inner.payload

    @property
    def key(self) -> str | None:
        return self._inner.key

    @property
    def closed(self) -> bool:
        return self._inner.closed

    def _current(self) -> H:
        """Only what can still change is read again."""
        inner = self._inner
        final = TERMINAL if isinstance(inner, AsyncJob) else ("completed",)
        is_known = inner._closed_record is not None or inner.record.state in final
        if not (is_known or inner._session.connection.is_closed or self._thread.is_closed):
            # A job's own `refresh` would also ask for its progress.
            self._thread.run(Handle.refresh(inner) if isinstance(inner, AsyncJob) else inner.refresh())
        return inner

    @overload
    def result(self, timeout: Seconds | None = None, *, type: type[T]) -> T: ...

    @overload
    def result(self, timeout: Seconds | None = None, *, type: Any = None) -> Any: ...

    def result(self, timeout: Seconds | None = None, *, type: Any = None) -> Any:
        """Wait for the result. For a job this only reads. A task's results are compared, and approved or disputed."""
        inner = self._inner
        if inner._is_ready:
            result = inner._outcome()
        else:
            is_a_look = timeout is not None and to_ms(timeout) <= 0
            result = self._wait(inner._session, inner.result(timeout), Awaited if is_a_look else inner._awaited)
        return result if type is None else as_type(result, type)

    history = _blocking(AsyncJob.history)
    why = _blocking(AsyncJob.why)


class Job(_Handle[AsyncJob]):
    __slots__ = ()

    @property
    def state(self) -> JobState:
        return self._current().state

    @property
    def worker(self) -> str | None:
        return self._current().worker

    @property
    def reward(self) -> Decimal:
        return self._inner.reward

    @property
    def error(self) -> str | None:
        """Why a worker last gave the job back."""
        return self._current().error

    @property
    def checked(self) -> bool:
        """Whether this very result has passed its run's check, or matched another account's."""
        return self._inner.checked

    @property
    def progress(self) -> Progress | None:
        """What its handler last reported, while it runs."""
        inner = self._inner
        if inner._is_detached or self._thread.is_closed or inner.state in TERMINAL:
            return None
        return self._thread.run(inner.refresh()).progress

    def logs(self, *, follow: bool = False) -> Generator[str, None, None]:
        """The lines that the handler has sent. With `follow`, also those to come, until the job has an answer."""
        inner, lines = self._inner, self._inner.logs(follow=follow)
        with suppress(StopAsyncIteration):
            while True:
                yield self._wait(inner._session, lines.asend(None), inner._awaited if follow else Awaited)

    approve = _blocking(AsyncJob.approve)
    dispute = _blocking(AsyncJob.dispute)
    cancel = _blocking(AsyncJob.cancel)
    extend = _blocking(AsyncJob.extend)
    close = _blocking(AsyncJob.close)


class Task(_Handle[AsyncTask]):
    __slots__ = ()

    @property
    def state(self) -> TaskState:
        return self._current().state

    @property
    def bids(self) -> list[Bid]:
        return self._current().bids

    @property
    def jobs(self) -> list[Job]:
        return [Job(job, self._thread) for job in self._current().jobs]

    close_bidding = _blocking(AsyncTask.close_bidding)
    cancel = _blocking(AsyncTask.cancel)
    close = _blocking(AsyncTask.close)


class Market(_Front[AsyncMarket]):
    """One key's client of one market. Threads may share it, and a forked process can go on using it."""

    def __init__(self, market: AsyncMarket, thread: LoopThread | None = None) -> None:
        super().__init__(market, thread or LoopThread("piecework-client"))
        self._owns_thread = thread is None
        self._is_open = False
        try:
            self._thread.run(market.__aenter__())
        except BaseException:
            self.close()
            raise
        self._is_open = True
        market.session.thread = self._thread
        unclosed[self] = self.close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        unclosed.pop(self, None)
        try:
            if self._is_open:
                self._is_open = False
                # A forked process that never used the client has nothing to close.
                if self._thread.has_started:
                    self._thread.run(self._inner.close())
        finally:
            if self._owns_thread:
                self._thread.close()

    @property
    def address(self) -> str:
        """The key's."""
        return self._inner.address

    @property
    def account(self) -> str:
        """The address that owns this key's money and jobs. It is the key's own, unless the key was granted."""
        return self._inner.account

    @property
    def names(self) -> Names:
        """For showing many addresses, with `brief` and `full`. They are read again if they are a minute old."""
        self._thread.run(self._inner.names.load())
        return self._inner.names

    @property
    def token(self) -> Token:
        return self._inner.token

    @property
    def genesis(self) -> Genesis:
        return self._inner.genesis

    def post(
        self,
        kind: str,
        payload: Any = None,
        *,
        reward: Tokens,
        idempotency_key: str | None = None,
        after: Iterable[Job | int] = (),
        **options: Unpack[JobOptions],
    ) -> Job:
        """Escrow `reward` for one job. With `after`, it starts when those jobs are approved, and gets their results."""
        earlier = [job._inner if isinstance(job, _Handle) else job for job in as_list(after)]
        posting = self._inner.post(
            kind, payload, reward=reward, idempotency_key=idempotency_key, after=earlier, **options
        )
        return Job(self._thread.run(posting), self._thread)

    def auction(
        self,
        kind: str,
        payload: Any = None,
        *,
        price: Tokens,
        same: Same | None = None,
        rounds: int = 1,
        idempotency_key: str | None = None,
        **options: Unpack[TaskOptions],
    ) -> Task:
        """Create a task and open its bidding. `price` is the most that one seat may cost."""
        opening = self._inner.auction(
            kind, payload, price=price, same=same, rounds=rounds, idempotency_key=idempotency_key, **options
        )
        return Task(self._thread.run(opening), self._thread)

    @overload
    def map(
        self, kind: str, items: Iterable[Any], *, reward: Tokens, **options: Unpack[MapJobOptions]
    ) -> Generator[Job, None, None]: ...

    @overload
    def map(
        self, kind: str, items: Iterable[Any], *, price: Tokens, **options: Unpack[MapTaskOptions]
    ) -> Generator[Task, None, None]: ...

    def map(self, kind: str, items: Iterable[Any], **options: Any) -> Generator[Any, None, None]:
        """A job for each item with `reward`, or an auction with `price`. Yields each when it is done, failed or not."""
        front = Job if "reward" in options else Task
        return self._drive(self._thread.run(self._inner._new_run(kind, *source_of(items), options)), front)

    def _drive(self, intake: Intake[Any], front: Callable[..., Any]) -> Generator[Any, None, None]:
        thread = self._thread
        intake.begin(thread.loop)
        try:
            intake.pull()
            while (done := self._wait(self._inner.session, intake.step(), intake.run.awaited)) is not None:
                for handle in done:
                    yield front(handle, thread)
                intake.pull()
        finally:
            if intake.is_under_way:
                ending = thread.submit(intake.stop())
                # The garbage collector can close this generator on any thread, and the loop's cannot wait for itself.
                if not thread.is_current():
                    ending.result()

    def job(self, id: int) -> Job:
        """A handle on any job that has not been closed."""
        return Job(self._thread.run(self._inner.job(id)), self._thread)

    def task(self, id: int, *, same: Same | None = None) -> Task:
        """A handle on any task that has not been closed."""
        return Task(self._thread.run(self._inner.task(id, same=same)), self._thread)

    def read(self, query: Query[R]) -> R:
        """Any query of `piecework.protocol.queries`."""
        return self._thread.run(self._inner.read(query))

    def changes(self, after: int | None = None, **filters: Any) -> Generator[Changes, None, None]:
        """The jobs and tasks that change, for ever. To resume, pass the last `through` as `after`."""
        return self._each(self._inner.changes(after, **filters))

    def pages(self, query: Query[Page]) -> Generator[Page, None, None]:
        """Every page of a list of jobs, tasks or workers, or of a history."""
        return self._each(self._inner.pages(query))

    online = _blocking(AsyncMarket.online)
    schedule = _blocking(AsyncMarket.schedule)
    schedules = _blocking(AsyncMarket.schedules)
    unschedule = _blocking(AsyncMarket.unschedule)
    kinds = _blocking(AsyncMarket.kinds)
    grant = _blocking(AsyncMarket.grant)
    revoke = _blocking(AsyncMarket.revoke)
    grants = _blocking(AsyncMarket.grants)
    members = _blocking(AsyncMarket.members)
    address_of = _blocking(AsyncMarket.address_of)
    name_of = _blocking(AsyncMarket.name_of)
    block = _blocking(AsyncMarket.block)
    unblock = _blocking(AsyncMarket.unblock)
    balance = _blocking(AsyncMarket.balance)
    transfer = _blocking(AsyncMarket.transfer)
    mint = _blocking(AsyncMarket.mint)
    burn = _blocking(AsyncMarket.burn)
    send = _blocking(AsyncMarket.send)
    send_all = _blocking(AsyncMarket.send_all)


def connect(
    url: Location | None = None, key: KeySource | None = None, *, patience: Seconds = DEFAULT_PATIENCE_S
) -> Market:
    """Connect to a market. By default: PIECEWORK_URL and PIECEWORK_KEY, then the local server and `default`.

    `url` may be several nodes of one market, or a database's path or URL to run the market in this process.
    `patience` is how long a call keeps trying while no writer answers.
    """
    return Market(AsyncMarket(url, key, patience))
