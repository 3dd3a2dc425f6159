"""The lists of workers, creators and members."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Annotated, Any, Final, TypeVar

from msgspec import Meta, Struct

from piecework.dashboard.page_request import Context, PageRequest, checked
from piecework.protocol.limits import MAX_REPORT_ROWS
from piecework.protocol.queries import GetLedger, GetReport, ListPresence
from piecework.protocol.records import Account, Worker
from piecework.protocol.replies import Seen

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
        return {
            "completed": worker.completed,
            "failed": worker.given_back,
            "late": worker.expired,
            "disputed": disputed,
        }

    @property
    def taken(self) -> int:
        return sum(self.outcomes.values())

    @property
    def disputes(self) -> int:
        """With those that it won, which are also among the jobs that it completed."""
        return self.outcomes["disputed"] + self.worker.disputes_won

    def rate(self, outcome: str) -> float:
        return self.outcomes[outcome] / (self.taken or 1)


def worker_rows(workers: Iterable[Worker], processes: Iterable[Seen]) -> list[WorkerRow]:
    """Leaves out the records that only say whether a key may stake or post."""
    heard = defaultdict(list)
    for process in processes:
        heard[process.queue, process.address].append(process)
    rows = [WorkerRow(worker, heard[worker.queue, worker.address]) for worker in workers]
    return [row for row in rows if row.worker.registered or row.taken or row.worker.earned or row.worker.slashed]


@dataclass
class CreatorRow:
    """`paid` counts the results of others that it has paid for, among them those of the disputes that it lost."""

    account: Account
    spent: int = 0
    paid: int = 0

    @property
    def disputes(self) -> int:
        account = self.account
        return account.disputes_won + account.disputes_lost + account.disputes_open + account.disputes_lapsed

    @property
    def results(self) -> int:
        """Those that it has accepted or disputed."""
        return max(0, self.paid - self.account.disputes_lost) + self.disputes


async def creator_rows(request: PageRequest, accounts: list[Account], only: str | None = None) -> list[CreatorRow]:
    rows = {account.address: CreatorRow(account) for account in accounts}
    report = await request.read(GetReport(by=("creator", "worker"), creator=only, limit=MAX_REPORT_ROWS))
    for group in report.rows:
        if row := rows.get(group.creator or ""):
            row.spent += group.tally.spent
            # Or a creator could water its record down with jobs that it does itself.
            row.paid += group.tally.completed * (group.worker != group.creator)
    return list(rows.values())


_WORKER_ORDERS: Final[Mapping[str, Callable[[WorkerRow], Any]]] = {
    "online": lambda row: (bool(row.online), row.worker.earned),
    "active": lambda row: row.worker.active,
    "completed": lambda row: (row.rate("completed"), row.taken),
    "failed": lambda row: row.rate("failed"),
    "late": lambda row: row.rate("late"),
    "disputed": lambda row: row.disputes / (row.taken or 1),
    "earned": lambda row: row.worker.earned,
    "slashed": lambda row: row.worker.slashed,
    "free_stake": lambda row: row.worker.free_stake,
}
_CREATOR_ORDERS: Final[Mapping[str, Callable[[CreatorRow], Any]]] = {
    "spent": lambda row: row.spent,
    "results": lambda row: row.results,
    "disputes": lambda row: row.disputes / (row.results or 1),
    **{end: attrgetter(f"account.disputes_{end}") for end in ("won", "lost", "open", "lapsed")},
    "escrowed": lambda row: row.account.escrowed,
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
    everyone = await creator_rows(request, (await request.read(GetLedger())).accounts)
    rows = [row for row in everyone if row.spent or row.disputes or row.account.escrowed]
    return _ranked(request, rows, _CREATOR_ORDERS)


async def members(request: PageRequest) -> Context:
    ledger = await request.read(GetLedger())
    rows = [account for account in ledger.accounts if account.member or account.removed]
    rows.sort(key=lambda account: (account.removed, account.name is None, account.name or account.address))
    staked: dict[str, int] = defaultdict(int)
    for worker in ledger.workers:
        staked[worker.address] += worker.stake
    return {**_page_of(request, rows), "staked": staked}
