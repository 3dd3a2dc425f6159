"""The asynchronous client."""

from collections.abc import AsyncGenerator, AsyncIterable, Callable, Collection, Generator, Iterable, Sequence
from decimal import Decimal
from typing import Any, Final, Self, TypeVar, Unpack, overload

import msgspec
from msgspec.structs import replace

from piecework.client.agreement import Same
from piecework.client.connection import DEFAULT_PATIENCE_S, Connection, Location
from piecework.client.job import AsyncJob
from piecework.client.map.budget import Budget
from piecework.client.map.intake import Intake, Source, source_of
from piecework.client.map.items import Encoder
from piecework.client.map.order import new_order
from piecework.client.map.recovery import Recovery
from piecework.client.map.reporting import RunReporter, run_id
from piecework.client.map.run import WINDOW
from piecework.client.names import Names
from piecework.client.options import (
    JobOptions,
    MapJobOptions,
    MapTaskOptions,
    ScheduleOptions,
    TaskOptions,
    When,
    creation,
    moment_ms,
    with_addresses,
)
from piecework.client.session import Session
from piecework.client.task import AsyncTask, create_task, require_rounds
from piecework.local.home import KeySource, address_of
from piecework.protocol.errors import PieceworkError, Refused
from piecework.protocol.instructions import CreateJob, CreateSchedule, CreateTask, Instruction
from piecework.protocol.keys import Key
from piecework.protocol.paging import Page, pages
from piecework.protocol.queries import (
    GetBalance,
    GetChanges,
    ListGrants,
    ListJobs,
    ListKinds,
    ListMembers,
    ListPresence,
    ListSchedules,
    ListTasks,
    Query,
)
from piecework.protocol.records import Genesis, KeyGrant
from piecework.protocol.replies import Changes, Kind, Member, Reply, Scheduled, Seen
from piecework.protocol.transactions import Outcome, build
from piecework.protocol.units import Seconds, Token, Tokens, to_ms

T = TypeVar("T")
R = TypeVar("R", bound=Reply)

_MOST_KINDS: Final = 500


class AsyncMarket:
    """One key's client of one market. Concurrent calls share transactions."""

    session: Session

    def __init__(self, url: Location | None, key: KeySource | None, patience: Seconds) -> None:
        patience_s = float("inf") if patience == float("inf") else to_ms(patience) / 1000
        self._open: Callable[[], Any] = lambda: Connection.open(url, key, patience_s=patience_s)

    async def __aenter__(self) -> Self:
        if not hasattr(self, "session"):
            self.session = Session(await self._open())
            await self.session.close_with_the_loop()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def close(self) -> None:
        await self.session.close()

    @property
    def address(self) -> str:
        """The key's."""
        return self.session.connection.key.address

    @property
    def account(self) -> str:
        """The address that owns this key's money and jobs. It is the key's own, unless the key was granted."""
        return self.session.account

    @property
    def names(self) -> Names:
        return self.session.names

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
        after: Iterable[AsyncJob | int] = (),
        **options: Unpack[JobOptions],
    ) -> AsyncJob:
        """Escrow `reward` for one job. With `after`, it starts when those jobs are approved, and gets their results."""
        earlier = list(map(_job_id, as_list(after)))
        session, units = self.session, self.token.to_units(reward)
        create = creation(
            session,
            CreateJob,
            await with_addresses(session, options),
            kind=kind,
            reward=units,
            idempotency_key=idempotency_key,
            after=earlier,
        )
        create, attachment, sent = await session.with_payload(create, payload)
        unpayable_bond = await session.bonds.before_posting(create.queue, units)
        record, is_earlier, receipt = await session.create(create, attachment)
        if unpayable_bond and not is_earlier:
            session.bonds.warn(unpayable_bond, f"job {record.id}")
        job = AsyncJob(session, record, receipt.position, sent)
        return await job.refresh() if is_earlier and record.error_hash else job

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
        session, units = self.session, self.token.to_units(price)
        require_rounds(rounds)
        create = creation(
            session,
            CreateTask,
            await with_addresses(session, options),
            kind=kind,
            price=units,
            idempotency_key=idempotency_key,
        )
        with_payload = await session.with_payload(create, payload)
        unpayable_bond = await session.bonds.before_posting(create.queue, units, create.seats)
        task = await create_task(session, *with_payload, same, rounds)
        if unpayable_bond:
            session.bonds.warn(unpayable_bond, f"a result of task {task.id}")
        return task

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
        return self._one_by_one(kind, *source_of(items), options)

    async def _one_by_one(
        self, kind: str, source: Source, total: int | None, options: dict[str, Any]
    ) -> AsyncGenerator[Any, None]:
        async with await self._new_run(kind, source, total, options) as intake:
            async for done in intake:
                for handle in done:
                    yield handle

    async def _new_run(self, kind: str, items: Source, total: int | None, options: dict[str, Any]) -> Intake[Any]:
        session, name, limit = self.session, options.pop("name", None), options.pop("budget", None)
        ordered, window = options.pop("ordered", True), options.pop("window", WINDOW)
        order = new_order(session, kind, await with_addresses(session, options))
        budget = Budget(self.token, None if limit is None else self.token.to_units(limit))
        recovery = None if name is None else Recovery(session, order, name)
        secret, id = (
            (await recovery.find_secret(), run_id(session, order, f"name {name}")) if recovery else (None, None)
        )
        reporter = RunReporter(session, order, id, name and str(name), total)
        return Intake(session, order, budget, recovery, reporter, Encoder(secret).encode, items, ordered, window)

    async def schedule(
        self,
        name: str,
        kind: str,
        payload: Any = None,
        *,
        cron: str,
        tz: str = "UTC",
        reward: Tokens,
        budget: Tokens,
        **options: Unpack[ScheduleOptions],
    ) -> Scheduled:
        """Escrow `budget`, from which the market posts a job at each tick. The same call again changes nothing."""
        # Only those who make a schedule pay for loading the time zones.
        from piecework.protocol.cron import next_tick

        session, amounts = self.session, {"reward": self.token.to_units(reward), "budget": self.token.to_units(budget)}
        resolved = await with_addresses(session, options)
        create = creation(session, CreateSchedule, resolved, name=name, kind=kind, cron=cron, tz=tz, **amounts)
        next_tick(cron, tz, session.connection.now_ms())
        create, attachment, _ = await session.with_payload(create, payload)
        session.bonds.forget()
        await session.do(create, attachment)
        for scheduled in await self.schedules():
            if scheduled.schedule.name == name:
                return scheduled
        raise PieceworkError(f"schedule {name} was made, and another process has removed it since.")

    async def schedules(self) -> list[Scheduled]:
        """This account's schedules, in base units, each with its next tick and what keeps it from firing."""
        return [one async for page in self.pages(ListSchedules(self.account)) for one in page.schedules]

    async def unschedule(self, name: str) -> None:
        """Remove a schedule, and take back what is left of its budget. The jobs that it has posted go on."""
        await self.send("remove_schedule", name=name)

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

    async def online(self, queue: str | None = None) -> list[Seen]:
        """The worker processes that are connected now, with their kinds and offers."""
        return [seen for seen in (await self.read(ListPresence(queue))).workers if seen.online]

    async def block(self, worker: str) -> None:
        """Keep an account from all of this account's jobs and auctions from now on."""
        await self.send("set_block", worker=await self.address_of(worker), blocked=True)

    async def unblock(self, worker: str) -> None:
        await self.send("set_block", worker=await self.address_of(worker), blocked=False)

    async def kinds(self, queue: str | None = None, kind: str | None = None) -> list[Kind]:
        """The work that is wanted, offered or described, the most wanted first. Schemas come only with `kind`."""
        return (await self.read(ListKinds(queue, kind, _MOST_KINDS))).kinds

    # Keys and members

    async def grant(
        self,
        key: str | Key,
        *,
        can: str | Collection[str],
        cap: Tokens | None = None,
        per: Seconds | None = None,
        expires: When | None = None,
    ) -> None:
        """Let a new key act for this account. It may spend `cap` in all, or in each period of `per`."""
        address = _key_address(key)
        rights = [right.strip() for right in can.split(",")] if isinstance(can, str) else list(can)
        await self.send(
            "grant",
            key=address,
            can=rights,
            cap=None if cap is None else self.token.to_units(cap),
            per_ms=None if per is None else to_ms(per),
            expires_ms=None if expires is None else moment_ms(self.session, expires),
            secret=self.session.secret.sealed_for(address).hex() if "post" in rights else None,
        )

    async def revoke(self, key: str | Key) -> None:
        """End a key's grant at once. Its jobs stay the account's, and its schedules are removed."""
        await self.send("revoke", key=_key_address(key))

    async def grants(self) -> list[KeyGrant]:
        """The keys that this account has granted, in base units. Some may be revoked, or have expired."""
        return (await self.read(ListGrants())).grants

    async def members(self) -> list[Member]:
        """Every member, removed ones too."""
        return [member async for page in self.pages(ListMembers()) for member in page.members]

    async def address_of(self, who: str) -> str:
        """The account that an address, a member's name or a local key's name stands for."""
        return await self.names.address_of(who)

    async def name_of(self, address: str) -> str:
        """An account's name, or its shortened address. Names are read at most once a minute."""
        return await self.names.show(address)

    # Money

    async def balance(self) -> Decimal:
        """The account's wallet."""
        return self.token.to_decimal((await self.read(GetBalance(self.account))).account.wallet)

    async def transfer(self, to: str, amount: Tokens) -> None:
        await self.send("transfer", to=await self.address_of(to), amount=self.token.to_units(amount))

    async def mint(self, to: str, amount: Tokens) -> None:
        """For the operator: new credit, which also makes `to` a member."""
        await self.send("mint", to=await self.address_of(to), amount=self.token.to_units(amount))

    async def burn(self, amount: Tokens, memo: str | None = None) -> None:
        await self.send("burn", amount=self.token.to_units(amount), memo=memo)

    # Everything else

    async def send(self, op: str, /, **fields: Any) -> dict[str, Any]:
        """Any instruction, in base units and milliseconds. Returns its outcome, or raises `Refused`."""
        instruction = build(op, fields)
        self.session.bonds.forget()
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
        self.session.bonds.forget()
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


def as_list(after: Iterable[T]) -> list[T]:
    if isinstance(after, str | bytes) or not isinstance(after, Iterable):
        raise TypeError("after takes a list of jobs, or of their ids. Write: after=[job]")
    return list(after)


def _job_id(job: AsyncJob | int) -> int:
    if isinstance(job, AsyncJob):
        return job.id
    if isinstance(job, bool) or not isinstance(job, int):
        raise TypeError(f"after takes jobs, or their ids, and not {job!r}.")
    return job


def _key_address(key: str | Key) -> str:
    return key.address if isinstance(key, Key) else address_of(key)


def connect_async(
    url: Location | None = None, key: KeySource | None = None, *, patience: Seconds = DEFAULT_PATIENCE_S
) -> AsyncMarket:
    """Use it with `async with`. The arguments are those of `connect`."""
    return AsyncMarket(url, key, patience)
