"""`piecework task …`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

from cyclopts import App, Parameter
from msgspec.structs import replace

from piecework.cli.auction import Offer, print_answer
from piecework.cli.bulk import BY_ID, Batch, Ids, Selection
from piecework.cli.common import DEFAULT_CLIENT, Client, Json
from piecework.cli.names import Names
from piecework.cli.options import Amount, Id, Name
from piecework.cli.output import Table, print_fields, print_json, print_table, say
from piecework.cli.values import TEXT_PAYLOAD, PayloadSource, preview
from piecework.cli.views import (
    NO_FILTERS,
    Filters,
    Part,
    print_listing,
    print_timeline,
    read_parts,
    record_json,
    show_deadline,
    time_left,
    timeline_json,
    timeline_of,
)
from piecework.protocol import instructions as do
from piecework.protocol.attachments import digest
from piecework.protocol.limits import MAX_PAGE
from piecework.protocol.queries import ListJobs, ListTasks
from piecework.protocol.records import CLOSABLE, Job, Task, TaskState
from piecework.protocol.replies import Reply
from piecework.protocol.transactions import build
from piecework.protocol.units import Token, show_duration

if TYPE_CHECKING:
    from piecework.client.blocking import Market

app = App(name="task", help="List, show and steer bidding tasks. `piecework auction` creates and opens one.")


@app.command(name="list")
def list_tasks(
    *,
    state: Annotated[tuple[TaskState, ...], Parameter(metavar="STATE")] = (),
    filters: Filters = NO_FILTERS,
    json: Json = False,
    client: Client = DEFAULT_CLIENT,
) -> None:
    """List tasks, newest first.

    Parameters
    ----------
    state
        Only in this state. Give it again for several.
    """
    with client.connect() as market:
        names, text = Names(), market.token.to_text

        def row(task: Task, reply: Reply) -> tuple[object, ...]:
            progress = f"{len(task.bids)}/{task.seats}", f"{task.standing}/{task.min_results}"
            whose = names.brief(task.creator), task.queue
            return task.id, task.state, task.kind, text(task.price), *progress, *whose, time_left(task, reply)

        columns = ("id", "state", "kind", "price", "seats", "results", "creator", "queue", "due")
        query = ListTasks(states=state, **filters.fields(market.address))
        print_listing(market, query, filters, None if json else Table(columns, ("id", "price")), row)


@app.command
def show(id: Id, /, *, json: Json = False, client: Client = DEFAULT_CLIENT) -> None:
    """Show a task with its bids and timeline, and its payload and results as far as this key may see.

    Parameters
    ----------
    id
        The task.
    """
    with client.connect() as market:
        page, token, names = market.read(ListTasks(ids=(id,))), market.token, Names()
        task = next(iter(page.tasks), None)
        parts = read_parts(market, task, "payload") if task else []
        jobs = _jobs_of(market, task) if task else []
        timeline = timeline_of(market, "task", id)
    if json:
        fields = record_json(task, page, token) if task else {"id": id, "state": "gone"}
        fields |= parts[0].json() if parts else {}
        fields["jobs"] = [record_json(job, page, token) | (said.json() if said else {}) for job, said in jobs]
        print_json(fields | {"timeline": timeline_json(timeline, token)})
        return
    print_fields(_fields(task, page, token, names) if task else {"task": id, "state": "gone"})
    for part in parts:
        part.print()
    if jobs:
        print()
    rows = [
        (job.id, job.state, names.brief(job.worker), token.to_text(job.reward), said and _summary(said))
        for job, said in jobs
    ]
    print_table(("job", "state", "worker", "bid", "result"), rows, right=("job", "bid"))
    print_timeline(timeline, token, names, with_jobs=True)


def _jobs_of(market: "Market", task: Task) -> list[tuple[Job, Part | None]]:
    """Each job with its result or, failing that, its worker's error."""
    jobs = market.read(ListJobs(ids=task.jobs)).jobs if task.jobs else []
    return [(job, next(iter(read_parts(market, job, "result", "error")), None)) for job in jobs]


def _summary(part: Part) -> str:
    return f"({part.missing})" if part.missing else "(error) " * (part.name == "error") + preview(part.value, 60)


def _fields(task: Task, reply: Reply, token: Token, names: Names) -> dict[str, object]:
    return {
        "task": task.id,
        "state": task.state,
        "bidding ends": show_deadline(task, reply),
        "kind": task.kind,
        "queue": task.queue,
        "creator": names.full(task.creator),
        "price": token.show(task.price),
        "ceiling": token.show(task.ceiling) if task.state == "accepting_bids" else None,
        "seats": f"{len(task.bids)} of {task.seats} taken",
        "results": f"{task.standing}, of {task.min_results} needed",
        "round": task.round,
        "timeout": show_duration(task.timeout_ms),
    }


@app.command
async def result(id: Id, /, *, json: Json = False, client: Client = DEFAULT_CLIENT) -> None:
    """Wait for every seat, print the answer that they agree on, approve those results and dispute the others.

    Parameters
    ----------
    id
        The task.
    """
    async with client.connect_async() as market:
        await print_answer(market, await market.task(id), json=json)


@app.command
async def create(
    kind: Name,
    payload: str | None = None,
    /,
    *,
    offer: Offer,
    source: PayloadSource = TEXT_PAYLOAD,
    client: Client = DEFAULT_CLIENT,
) -> None:
    """Create a task without opening its bidding, and print its id.

    Parameters
    ----------
    kind
        The kind of work, which workers choose by.
    payload
        The task's input, as text.
    """
    from piecework.client.options import task_order

    value = source.read(payload)
    async with client.connect_async() as market:
        order = task_order(market.session, kind, offer.price, offer.options(), offer.idempotency_key)
        if attachment := market.session.pack_payload(value, offer.idempotency_key):
            order = replace(order, payload_hash=digest(attachment))
        outcome, _ = await market.session.do(order, attachment)
    print(outcome.task, flush=True)
    say(f"Open its bidding with: piecework task open {outcome.task}")


@app.command(name="open")
async def open_bidding(
    ids: Ids,
    /,
    *,
    price: Amount | None = None,
    seats: int | None = None,
    json: Json = False,
    client: Client = DEFAULT_CLIENT,
) -> int:
    """Escrow the price of every seat, and start a round of bidding.

    Parameters
    ----------
    price
        The most that one seat may cost. Default: as before.
    seats
        How many workers. Default: as before.
    """
    async with client.connect_async() as market:
        fields = {"price": None if price is None else market.token.to_units(price), "seats": seats}
        batch = Batch(market, "task", "opened", lambda id: build("open_bidding", {"task": id, **fields}), json)
        return await batch.send(ids)


@app.command
async def bid(id: Id, price: Amount, /, *, client: Client = DEFAULT_CLIENT) -> None:
    """Take a seat by hand, or lower this key's bid, and print the id of the seat's job.

    Parameters
    ----------
    id
        The task.
    price
        What to be paid, in tokens.
    """
    async with client.connect_async() as market:
        print((await market.send("place_bid", task=id, price=market.token.to_units(price)))["job"])


@app.command
async def reset(ids: Ids, /, *, json: Json = False, client: Client = DEFAULT_CLIENT) -> int:
    """Ready tasks for another round: ones that are taking bids, have failed or were cancelled."""
    async with client.connect_async() as market:
        bidding: set[int] = set()
        for start in range(0, len(ids), MAX_PAGE // 2):
            query = ListTasks(ids=tuple(ids[start : start + MAX_PAGE // 2]), states=("accepting_bids",))
            bidding.update(task.id for task in (await market.read(query)).tasks)

        def instruction(id: int) -> do.Instruction:
            return do.ResetAcceptingBidsToCreated(id) if id in bidding else do.ResetFailedBidsToCreated(id)

        return await Batch(market, "task", "reset", instruction, json).send(ids)


def _add_step(name: str, instruction: Callable[[int], do.Instruction], done: str, summary: str) -> None:
    @app.command(name=name, help=summary)
    async def step(ids: Ids, /, *, json: Json = False, client: Client = DEFAULT_CLIENT) -> int:
        async with client.connect_async() as market:
            return await Batch(market, "task", done, instruction, json).send(ids)


_BY_THE_SERVER = "The server does this by itself."
_add_step("withdraw-bid", do.WithdrawBid, "left", "Free this key's seats.")
_add_step("close-bidding", do.CloseBidding, "started", "Start the work now, with the bids that there are.")
_add_step("complete", do.CompleteTask, "completed", "Approve every result of these tasks, without comparing them.")
_add_step("fail-bids", do.FailedBids, "cancelled", f"Cancel tasks that drew too few bids in time. {_BY_THE_SERVER}")
_add_step("mark-submitted", do.MarkAsSubmitted, "moved on", f"Move on tasks with enough results. {_BY_THE_SERVER}")
_add_step("mark-failed", do.MarkAsFailed, "failed", f"Fail tasks that ended with too few results. {_BY_THE_SERVER}")


@app.command
async def cancel(
    ids: Ids | None = None, /, *, selection: Selection = BY_ID, json: Json = False, client: Client = DEFAULT_CLIENT
) -> int:
    """Call off tasks that are taking bids. The escrow comes back."""
    async with client.connect_async() as market:
        query = ListTasks(creator=market.address, states=("accepting_bids",))
        return await Batch(market, "task", "called off", do.CancelBid, json).send_selected(ids, selection, query)


@app.command
async def close(
    ids: Ids | None = None, /, *, selection: Selection = BY_ID, json: Json = False, client: Client = DEFAULT_CLIENT
) -> int:
    """Take back the rent of finished tasks and their jobs. Their payloads and results are deleted."""
    async with client.connect_async() as market:
        batch = Batch(market, "task", "closed", do.CloseTask, json)
        query = ListTasks(creator=market.address, states=CLOSABLE)
        return await batch.send_selected(ids, selection, query, lambda task: task.at_rest)
