"""Workers, creators, and one key in full."""

from collections.abc import Sequence
from typing import Annotated, Final

from msgspec import Meta, Struct

from piecework.dashboard.page_request import Context, PageRequest, checked
from piecework.protocol.queries import GetBalance, GetLedger, ListJobs, ListQueues
from piecework.protocol.records import Account, Worker
from piecework.protocol.wording import has_disputes

_PAGE: Final = 50
_LATEST: Final = 10

_DISPUTE_ORDERS: Final = ("disputes_lost", "disputes_open", "disputes_lapsed")
_WORKER_ORDERS: Final = ("earned", "stake", "active", "completed", "given_back", "expired", "slashed", *_DISPUTE_ORDERS)
_CREATOR_ORDERS: Final = ("escrowed", "wallet", "unreviewed", "disputes_won", *_DISPUTE_ORDERS)


class _Position(Struct):
    start: Annotated[int, Meta(ge=0)] = 0


def _ranked(request: PageRequest, rows: Sequence[Worker | Account], orders: tuple[str, ...]) -> Context:
    """A page of `rows`, highest first by the column that was asked for."""
    by = request.params["by"] if request.params.get("by") in orders else orders[0]
    start = checked(_Position, request.given("start")).start
    ranked = sorted(rows, key=lambda row: (-getattr(row, by), row.address))
    end = start + _PAGE
    return {"rows": ranked[start:end], "by": by, "total": len(rows), "next": end if end < len(rows) else 0}


async def workers(request: PageRequest) -> Context:
    ledger, chosen = await request.read(GetLedger()), request.params.get("queue")
    rows = [worker for worker in ledger.workers if chosen in (None, worker.queue)]
    queues = {queue.name: queue for queue in ledger.queues}
    return {**_ranked(request, rows, _WORKER_ORDERS), "queues": queues, "chosen": chosen}


async def creators(request: PageRequest) -> Context:
    accounts = (await request.read(GetLedger())).accounts
    rows = [account for account in accounts if account.escrowed or has_disputes(account)]
    return _ranked(request, rows, _CREATOR_ORDERS)


async def key(request: PageRequest) -> Context:
    address = request.params["address"]
    balance = await request.read(GetBalance(address))
    return {
        "address": address,
        "balance": balance,
        "queues": {queue.name: queue for queue in (await request.read(ListQueues())).queues},
        "posted": (await request.read(ListJobs(creator=address, limit=_LATEST))).jobs,
        "worked": (await request.read(ListJobs(worker=address, limit=_LATEST))).jobs,
    }
