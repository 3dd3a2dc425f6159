"""`piecework stake …`."""

from typing import Annotated, Any

from cyclopts import App, Parameter

from piecework.cli.common import DEFAULT_CLIENT, Client, Json
from piecework.cli.options import Name, Quantity, Who
from piecework.cli.output import Table, print_fields, print_json, print_json_array, say
from piecework.cli.views import show_last_seen
from piecework.protocol.errors import Refused
from piecework.protocol.json_form import to_json
from piecework.protocol.limits import MAX_PAGE
from piecework.protocol.queries import ListPresence, ListWorkers
from piecework.protocol.records import Worker
from piecework.protocol.replies import Reply, Seen

app = App(name="stake", help="List workers, and manage your stake. `piecework worker` registers by itself.")

InQueue = Annotated[Name, Parameter(help="The queue that the stake is in.")]
Slots = Annotated[int, Parameter(help="The most jobs and bids that your account may hold at once.")]


def _status(worker: Worker) -> str:
    if worker.removed:
        return "removed"
    return "denied" if worker.allowed is False else "registered" if worker.registered else "unregistered"


def _presence(processes: list[Seen], reply: Reply) -> tuple[str | None, str | None]:
    """When an account was last seen, and for which kinds. The first of its processes is the one seen last."""
    if not processes:
        return None, None
    latest = [seen for seen in processes if seen.online] or processes[:1]
    kinds = {kind for seen in latest for kind in seen.kinds or ("any",)}
    return show_last_seen(latest[0], reply), ", ".join(sorted(kinds))


@app.command(name="list")
def list_workers(
    *, queue: Name | None = None, mine: bool = False, json: Json = False, client: Client = DEFAULT_CLIENT
) -> None:
    """List workers with their stakes, loads and records, and when each was last seen.

    Args:
        queue: Only in this queue.
        mine: Only your account's.
    """
    with client.connect() as market:
        pages = market.pages(ListWorkers(queue=queue, address=market.account if mine else None, limit=MAX_PAGE))
        text = market.token.to_text
        if json:
            print_json_array(to_json(worker, text) for page in pages for worker in page.workers)
            return
        presence, names = market.read(ListPresence(queue)), market.names
        processes: dict[tuple[str, str], list[Seen]] = {}
        for seen in sorted(presence.workers, key=lambda seen: (not seen.online, -seen.last_seen_ms)):
            processes.setdefault((seen.queue, seen.address), []).append(seen)
        numbers = ("stake", "load", "done", "gave back", "expired", "lost", "disputed", "lapsed", "earned")
        table = Table(("queue", "worker", "status", *numbers, "seen", "kinds"), right=numbers)
        for page in pages:
            table.print(
                (
                    *(
                        worker.queue,
                        names.name_of(worker.address) or worker.address,
                        _status(worker),
                        text(worker.stake),
                    ),
                    f"{worker.active}/{worker.max_active}",
                    *(worker.completed, worker.given_back, worker.expired, worker.disputes_lost),
                    *(worker.disputes_open, worker.disputes_lapsed, text(worker.earned)),
                    *_presence(processes.get((worker.queue, worker.address), []), presence),
                )
                for worker in page.workers
            )
    if not table.rows:
        say("No workers match.")


@app.command
def show(
    address: Who | None = None, /, *, queue: InQueue = "default", json: Json = False, client: Client = DEFAULT_CLIENT
) -> None:
    """Show one worker's stake, what can be withdrawn, and its record.

    Args:
        address: Another worker's name or address.
    """
    with client.connect() as market:
        owner, token = market.address_of(address) if address else market.account, market.token
        found = market.read(ListWorkers(queue=queue, address=owner)).workers
        who = market.names.full(owner)
    if not found:
        raise Refused("not_registered", f"{who} has never staked in queue {queue}. See: piecework stake list")
    (worker,) = found
    spare = {"free_stake": max(0, worker.free_stake), "withdrawable": max(0, worker.stake - worker.unsettled_slash)}
    if json:
        print_json(to_json(worker, token.to_text) | {name: token.to_text(units) for name, units in spare.items()})
        return
    print_fields(
        {
            "worker": who,
            "queue": queue,
            "status": _status(worker),
            "stake": token.show(worker.stake),
            **{name.replace("_", " "): token.show(units) for name, units in spare.items()},
            "active": f"{worker.active} of {worker.max_active}",
            "unsettled": worker.unsettled,
            "completed": worker.completed,
            "given back": worker.given_back,
            "expired": worker.expired,
            "disputes lost": worker.disputes_lost,
            "disputes won": worker.disputes_won,
            "not ruled on": f"{worker.disputes_open:,} open, {worker.disputes_lapsed:,} lapsed",
            "earned": token.show(worker.earned),
            "slashed": token.show(worker.slashed),
        }
    )


def _send(client: Client, op: str, queue: str, **fields: Any) -> None:
    """Fields that are text are amounts of tokens."""
    with client.connect() as market:
        token = market.token
        units = {name: token.to_units(value) for name, value in fields.items() if isinstance(value, str)}
        market.send(op, queue=queue, **fields | units)
        (worker,) = market.read(ListWorkers(queue=queue, address=market.account)).workers
        wallet = f"The wallet has {market.balance():f} {token.symbol}."
    if worker.registered:
        say(
            f"The stake in queue {queue} is {token.show(worker.stake)}, for up to {worker.max_active} at once. {wallet}"
        )
    else:
        say(f"Left queue {queue}, with the whole stake. {wallet}")


@app.command
def register(
    amount: Quantity, /, *, max_active: Slots = 1, queue: InQueue = "default", client: Client = DEFAULT_CLIENT
) -> None:
    """Stake in a queue, to work there."""
    _send(client, "register_worker", queue, stake=amount, max_active=max_active)


@app.command
def update(*, max_active: Slots, queue: InQueue = "default", client: Client = DEFAULT_CLIENT) -> None:
    """Set how many jobs your account may hold. Lowering it ends nothing that is under way."""
    _send(client, "update_worker", queue, max_active=max_active)


@app.command
def add(amount: Quantity, /, *, queue: InQueue = "default", client: Client = DEFAULT_CLIENT) -> None:
    """Move money from the wallet to the stake."""
    _send(client, "add_stake", queue, amount=amount)


@app.command
def withdraw(amount: Quantity, /, *, queue: InQueue = "default", client: Client = DEFAULT_CLIENT) -> None:
    """Take back stake that no unsettled job needs."""
    _send(client, "withdraw_stake", queue, amount=amount)


@app.command
def deregister(*, queue: InQueue = "default", client: Client = DEFAULT_CLIENT) -> None:
    """Leave a queue with the whole stake, once every job is settled."""
    _send(client, "deregister_worker", queue)
