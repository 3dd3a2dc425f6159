"""The asynchronous client."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable, Sequence
from decimal import Decimal
from typing import Any, Self, TypeVar, Unpack, overload

import msgspec
from msgspec.structs import replace

from piecework.client.agreement import Same
from piecework.client.connection import DEFAULT_PATIENCE_S, Connection, Location
from piecework.client.intake import Intake
from piecework.client.items import Encoder
from piecework.client.job import AsyncJob, posted_record
from piecework.client.job_run import JobRun
from piecework.client.options import (
    Check,
    JobOptions,
    MapJobOptions,
    MapTaskOptions,
    TaskOptions,
    job_order,
    task_order,
)
from piecework.client.run import WINDOW, Run
from piecework.client.session import Session
from piecework.client.task import AsyncTask, create_task, require_rounds
from piecework.client.task_run import TaskRun
from piecework.local.home import KeySource
from piecework.protocol.attachments import digest
from piecework.protocol.errors import Refused
from piecework.protocol.instructions import Instruction
from piecework.protocol.paging import Page, pages
from piecework.protocol.queries import GetBalance, GetChanges, ListJobs, ListTasks, Query
from piecework.protocol.records import Genesis
from piecework.protocol.replies import Changes, Reply
from piecework.protocol.transactions import Outcome, build
from piecework.protocol.units import Seconds, Token, Tokens, to_ms

R = TypeVar("R", bound=Reply)


class AsyncMarket:
    """One key's client of one market. Concurrent calls share transactions."""

    session: Session

    def __init__(self, url: Location | None, key: KeySource | None, patience: Seconds) -> None:
        patience_s = float("inf") if patience == float("inf") else to_ms(patience) / 1000
        self._open: Callable[[], Any] = lambda: Connection.open(url, key, patience_s=patience_s)
        self._runs: set[Intake[Any]] = set()

    async def __aenter__(self) -> Self:
        if not hasattr(self, "session"):
            self.session = Session(await self._open())
            self._loop = asyncio.get_running_loop()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def close(self) -> None:
        # Leaving an `async for` early does not close its generator.
        await asyncio.gather(*[intake.stop() for intake in list(self._runs)])
        await self.session.close()

    @property
    def address(self) -> str:
        return self.session.address

    @property
    def token(self) -> Token:
        return self.session.token

    @property
    def genesis(self) -> Genesis:
        return self.session.connection.genesis

    # Work

    async def post(
        self,
        kind: str,
        payload: Any = None,
        *,
        reward: Tokens,
        idempotency_key: str | None = None,
        **options: Unpack[JobOptions],
    ) -> AsyncJob:
        """Escrow `reward` for one job."""
        session = self.session
        order = job_order(session, kind, reward, options, idempotency_key)
        if attachment := session.pack_payload(payload, idempotency_key):
            order = replace(order, payload_hash=digest(attachment))
        outcome, position = await session.do(order, attachment)
        record = posted_record(session, outcome.job or 0, order, session.connection.now_ms())
        job = AsyncJob(session, record, position, payload)
        return await job.refresh() if outcome.existing else job

    async def auction(
        self,
        kind: str,
        payload: Any = None,
        *,
        price: Tokens,
        same: Same | None = None,
        rounds: int = 1,
        idempotency_key: str | None = None,
        **options: Unpack[TaskOptions],
    ) -> AsyncTask:
        """Create a task and open its bidding. `price` is the most that one seat may cost."""
        session = self.session
        require_rounds(rounds)
        order = task_order(session, kind, price, options, idempotency_key)
        if attachment := session.pack_payload(payload, idempotency_key):
            order = replace(order, payload_hash=digest(attachment))
        return await create_task(session, order, attachment, payload, same, rounds)

    @overload
    def map(
        self, kind: str, items: Iterable[Any] | AsyncIterable[Any], *, reward: Tokens, **options: Unpack[MapJobOptions]
    ) -> AsyncGenerator[AsyncJob, None]: ...

    @overload
    def map(
        self, kind: str, items: Iterable[Any] | AsyncIterable[Any], *, price: Tokens, **options: Unpack[MapTaskOptions]
    ) -> AsyncGenerator[AsyncTask, None]: ...

    def map(self, kind: str, items: Iterable[Any] | AsyncIterable[Any], **options: Any) -> AsyncGenerator[Any, None]:
        """A job for each item with `reward`, or an auction with `price`. Yields each when it is done, failed or not."""
        return self._drive(self._new_run(kind, items, options))

    def _new_run(self, kind: str, items: Iterable[Any] | AsyncIterable[Any], options: dict[str, Any]) -> Intake[Any]:
        if ("reward" in options) == ("price" in options):
            raise TypeError("map takes either reward=, for jobs, or price=, for auctions.")
        if isinstance(items, str | bytes | dict):
            raise TypeError(f"map would pay for each element of this {type(items).__name__}. Pass a list of payloads.")
        encoder = Encoder(self.session, kind, options.pop("name", None))
        return Intake(self._run_for(kind, options), encoder, items, self._loop)

    def _run_for(self, kind: str, options: Any) -> Run[Any]:
        session, budget = self.session, options.pop("budget", None)
        shared = {
            "budget": None if budget is None else self.token.to_units(budget),
            "ordered": options.pop("ordered", True),
            "window": options.pop("window", WINDOW),
        }
        if "reward" in options:
            check: Check | None = options.pop("check", None)
            return JobRun(session, job_order(session, kind, options.pop("reward"), options), check, **shared)
        same, rounds = options.pop("same", None), options.pop("rounds", 1)
        return TaskRun(session, task_order(session, kind, options.pop("price"), options), same, rounds, **shared)

    async def _drive(self, intake: Intake[Any]) -> AsyncGenerator[Any, None]:
        self._runs.add(intake)
        try:
            intake.pull()
            while (done := await intake.step()) is not None:
                for handle in done:
                    yield handle
                intake.pull()
        finally:
            await self._end_run(intake)

    async def _end_run(self, intake: Intake[Any]) -> None:
        await intake.stop()
        self._runs.discard(intake)

    async def job(self, id: int) -> AsyncJob:
        """A handle on any job that has not been closed."""
        page = await self.read(ListJobs(ids=(id,), include=("errors", "payloads", "task_payloads")))
        if not page.jobs:
            raise Refused("not_found", f"job {id} does not exist, or was closed. See: piecework job list")
        job = AsyncJob(self.session, page.jobs[0], page.position)
        job._update(page.jobs[0], page)
        return job

    async def task(self, id: int, *, same: Same | None = None) -> AsyncTask:
        """A handle on any task that has not been closed."""
        page = await self.read(ListTasks(ids=(id,), include=("task_payloads",)))
        if not page.tasks:
            raise Refused("not_found", f"task {id} does not exist, or was closed. See: piecework task list")
        task = AsyncTask(self.session, page.tasks[0], page.position, same=same)
        task._update(page.tasks[0], page)
        return await task.refresh()

    # Money

    async def balance(self) -> Decimal:
        """This key's wallet."""
        return self.token.to_decimal((await self.read(GetBalance(self.address))).account.wallet)

    async def transfer(self, to: str, amount: Tokens) -> None:
        await self.send("transfer", to=to, amount=self.token.to_units(amount))

    async def mint(self, to: str, amount: Tokens) -> None:
        """For the operator: new credit, which also makes `to` a member."""
        await self.send("mint", to=to, amount=self.token.to_units(amount))

    async def burn(self, amount: Tokens, memo: str | None = None) -> None:
        await self.send("burn", amount=self.token.to_units(amount), memo=memo)

    # Everything else

    async def send(self, op: str, /, **fields: Any) -> dict[str, Any]:
        """Any instruction, in base units and milliseconds. Returns its outcome, or raises `Refused`."""
        instruction = build(op, fields)
        if instruction.attaches and getattr(instruction, instruction.attaches):
            # A hash with no attachment fails its whole transaction, so it shares one with nobody.
            (outcome,) = (await self.session.connection.commit([instruction])).outcomes
        else:
            (outcome,), _ = await self.session.outbox.send([instruction])
        result: dict[str, Any] = msgspec.to_builtins(outcome.accepted())
        result.pop("existing", None)
        return result

    async def send_all(self, instructions: Sequence[Instruction]) -> list[Outcome]:
        """Any number of instructions, in order. A refusal is an outcome with a `code`, and is not raised."""
        return await self.session.outbox.send_all(instructions)

    async def read(self, query: Query[R]) -> R:
        """Any query of `piecework.protocol.queries`."""
        return await self.session.connection.read(query)

    def pages(self, query: Query[Page]) -> AsyncGenerator[Page, None]:
        """Every page of a list of jobs, tasks or workers, or of a history."""
        return pages(self.read, query)

    async def changes(self, after: int | None = None, **filters: Any) -> AsyncGenerator[Changes, None]:
        """The jobs and tasks that change, for ever. To resume, pass the last `through` as `after`."""
        connection = self.session.connection
        query = GetChanges(
            connection.position if after is None else after, wait_ms=connection.longest_wait_ms, **filters
        )
        while True:
            changes = await self.read(query)
            if changes.jobs or changes.tasks or changes.gone_jobs or changes.gone_tasks:
                yield changes
            query = replace(query, after=changes.through)


def connect_async(
    url: Location | None = None, key: KeySource | None = None, *, patience: Seconds = DEFAULT_PATIENCE_S
) -> AsyncMarket:
    """Use it with `async with`. The arguments are those of `connect`."""
    return AsyncMarket(url, key, patience)
