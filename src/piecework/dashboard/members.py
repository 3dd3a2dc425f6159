"""The lists of workers, creators and members."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Final, TypeVar

from msgspec import Meta, Struct

from piecework.dashboard.page_request import Context, PageRequest, checked
from piecework.protocol.queries import GetLedger, ListPresence, ListRuns
from piecework.protocol.records import Account, Worker
from piecework.protocol.replies import Seen
from piecework.protocol.wording import has_disputes

T = TypeVar("T")

_PAGE: Final = 50


class _Position(Struct):
    start: Annotated[int, Meta(ge=0)] = 0


@dataclass(frozen=True)
class WorkerRow:
    """A worker's record in one queue, with its processes that the server has heard."""

    worker: Worker
    processes: list[Seen]

    @property
    def online(self) -> list[Seen]:
        return [process for process in self.processes if process.online]

    @property
    def last_seen_ms(self) -> int:
        return max((process.last_seen_ms for process in self.processes), default=0)

    @property
    def kinds(self) -> list[str] | None:
        """What its processes that are online take, or None for any kind."""
        lists = [process.kinds for process in self.online]
        return None if None in lists else sorted({kind for kinds in lists for kind in kinds or ()})

    @property
    def outcomes(self) -> dict[str, int]:
        """How the jobs that it took for others have ended. A dispute that is still open counts as one."""
        worker = self.worker
        disputed = worker.disputes_lost + worker.disputes_lapsed + worker.disputes_open
        return {"completed": worker.completed, "failed": worker.given_back, "late": worker.expired, "disputed": disputed}

    @property
    def taken(self) -> int:
        return sum(self.outcomes.values())

    def rate(self, outcome: str) -> float:
        return self.outcomes[outcome] / (self.taken or 1)


def worker_rows(workers: Iterable[Worker], processes: Iterable[Seen]) -> list[WorkerRow]:
    """Leaves out the records that only say whether a key may stake or post."""
    heard = defaultdict(list)
    for process in processes:
        heard[process.queue, process.address].append(process)
    rows = [WorkerRow(worker, heard[worker.queue, worker.address]) for worker in workers]
    return [row for row in rows if row.worker.registered or row.taken or row.worker.earned or row.worker.slashed]


_WORKER_ORDERS: Final[Mapping[str, Callable[[WorkerRow], Any]]] = {
    "online": lambda row: (bool(row.online), row.worker.earned),
    "active": lambda row: row.worker.active,
    "completed": lambda row: (row.rate("completed"), row.taken),
    "failed": lambda row: row.rate("failed"),
    "late": lambda row: row.rate("late"),
    "disputed": lambda row: row.rate("disputed"),
    "earned": lambda row: row.worker.earned,
    "slashed": lambda row: row.worker.slashed,
    "free_stake": lambda row: row.worker.free_stake,
}
_CREATOR_ORDERS: Final[Mapping[str, Callable[[Account], Any]]] = {
    column: lambda account, column=column: getattr(account, column)  # type: ignore[misc]
    for column in ("escrowed", "unreviewed", "disputes_won", "disputes_lost", "disputes_open", "disputes_lapsed")
}


def _page_of(request: PageRequest, rows: list[T]) -> Context:
    start = checked(_Position, request.given("start")).start
    end = start + _PAGE
    return {"rows": rows[start:end], "total": len(rows), "next": end if end < len(rows) else 0}


def _ranked(request: PageRequest, rows: list[T], orders: Mapping[str, Callable[[T], Any]]) -> Context:
    """A page of `rows`, highest first by the column that was asked for."""
    by = request.params["by"] if request.params.get("by") in orders else next(iter(orders))
    return {"by": by, **_page_of(request, sorted(rows, key=orders[by], reverse=True))}


async def workers(request: PageRequest) -> Context:
    ledger, chosen = await request.read(GetLedger()), request.params.get("queue")
    in_queue = [worker for worker in ledger.workers if chosen in (None, worker.queue)]
    rows = worker_rows(in_queue, (await request.read(ListPresence())).workers)
    online = sum(bool(row.online) for row in rows)
    return {**_ranked(request, rows, _WORKER_ORDERS), "online": online, "chosen": chosen, "changes_unlogged": True}


async def creators(request: PageRequest) -> Context:
    accounts = (await request.read(GetLedger())).accounts
    with_runs = {run.creator for run in (await request.read(ListRuns(limit=1000))).runs}
    rows = [one for one in accounts if one.escrowed or has_disputes(one) or one.address in with_runs]
    return _ranked(request, rows, _CREATOR_ORDERS)


async def members(request: PageRequest) -> Context:
    ledger = await request.read(GetLedger())
    rows = [account for account in ledger.accounts if account.member or account.removed]
    rows.sort(key=lambda account: (account.removed, account.name is None, account.name or account.address))
    staked: dict[str, int] = defaultdict(int)
    for worker in ledger.workers:
        staked[worker.address] += worker.stake
    return {**_page_of(request, rows), "staked": staked}
