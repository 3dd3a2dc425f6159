"""`piecework task …`."""

from typing import TYPE_CHECKING, Annotated

from cyclopts import App

from piecework.cli.auction import Offer, print_answer
from piecework.cli.bulk import BY_THE_SERVER, Ids, add_command, report
from piecework.cli.common import DEFAULT_CLIENT, Client, Json
from piecework.cli.options import Amount, Name, TaskId
from piecework.cli.output import Table, print_table, say
from piecework.cli.values import TEXT_PAYLOAD, PayloadSource, SaveTo, preview
from piecework.cli.views import (
    NO_FILTERS,
    OF_STATE,
    Details,
    Filters,
    part_json,
    print_listing,
    record_json,
    show_deadline,
    show_pairs,
    time_left,
)
from piecework.client.bulk import in_pages, reset_tasks, send_for_each
from piecework.client.inspection import Part, read_parts
from piecework.client.names import Names
from piecework.client.options import creation, with_addresses
from piecework.protocol.instructions import CreateTask
from piecework.protocol.queries import ExplainWait, ListJobs, ListTasks
from piecework.protocol.records import Job, Task, TaskState
from piecework.protocol.replies import Reply
from piecework.protocol.units import Token, show_duration

if TYPE_CHECKING:
    from piecework.client.blocking import Market

app = App(name="task", help="List, show and steer bidding tasks. `piecework auction` creates and opens one.")


@app.command(name="list")
def list_tasks(
    *,
    state: Annotated[tuple[TaskState, ...], OF_STATE] = (),
    filters: Filters = NO_FILTERS,
    json: Json = False,
    client: Client = DEFAULT_CLIENT,
) -> None:
    """List tasks, newest first."""
    with client.connect() as market:
        names, text = market.names, market.token.to_text

        def row(task: Task, reply: Reply) -> tuple[object, ...]:
            progress = f"{len(task.bids)}/{task.seats}", f"{task.standing}/{task.min_results}"
            whose = names.brief(task.creator), task.queue
            return task.id, task.state, task.kind, text(task.price), *progress, *whose, time_left(task, reply)

        columns = ("id", "state", "kind", "price", "seats", "results", "creator", "queue", "due")
        query = ListTasks(states=state, **filters.fields(market))
        print_listing(market, query, filters, None if json else Table(columns, ("id", "price")), row)


@app.command
def show(id: TaskId, /, *, json: Json = False, client: Client = DEFAULT_CLIENT) -> None:
    """Show a task with its bids and timeline, and its payload and results as far as this key may see."""
    with client.connect() as market:
        details, token = Details(market, "task", id, "payload"), market.token
        jobs = _jobs_of(market, details.record) if details.record else []
        is_waiting = details.record and details.record.state == "accepting_bids" and not details.record.bids
        why = market.read(ExplainWait(task=id)).message if is_waiting else None
    if json:
        details.print_json(
            waiting=why,
            jobs=[record_json(job, details.reply, token) | (part_json(part) if part else {}) for job, part in jobs],
        )
        return
    details.print_record(_fields, waiting=why)
    if jobs:
        print()
    rows = [
        (job.id, job.state, details.names.brief(job.worker or ""), token.to_text(job.reward), part and _summary(part))
        for job, part in jobs
    ]
    print_table(("job", "state", "worker", "bid", "result"), rows, right=("job", "bid"))
    details.print_timeline()


def _jobs_of(market: "Market", task: Task) -> list[tuple[Job, Part | None]]:
    """Each job with its result or, failing that, its worker's error."""
    jobs = market.read(ListJobs(ids=task.jobs)).jobs if task.jobs else []
    return [(job, next(iter(read_parts(market, job, "result", "error")), None)) for job in jobs]


def _summary(part: Part) -> str:
    return f"({part.missing})" if part.missing else "(error) " * (part.name == "error") + preview(part.value, 60)


def _fields(task: Task, reply: Reply, token: Token, names: Names) -> dict[str, object]:
    return {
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
        "heartbeat": show_duration(task.heartbeat_ms) if task.heartbeat_ms else None,
        "needs": show_pairs(task.needs),
    }


@app.command
async def result(id: TaskId, /, *, output: SaveTo = None, json: Json = False, client: Client = DEFAULT_CLIENT) -> None:
    """Wait for every seat, print the answer that they agree on, approve those results and dispute the others."""
    async with client.connect_async() as market:
        await print_answer(market, await market.task(id), output, json=json)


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
    value = source.read(payload)
    async with client.connect_async() as market:
        fields = {"kind": kind, "price": market.token.to_units(offer.price), "idempotency_key": offer.idempotency_key}
        order = creation(market.session, CreateTask, await with_addresses(market.session, offer.options()), **fields)
        outcome, _ = await market.session.do(*(await market.session.with_payload(order, value))[:2])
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

    Args:
        price: The most that one seat may cost. Default: as before.
        seats: How many workers. Default: as before.
    """
    async with client.connect_async() as market:
        units = None if price is None else market.token.to_units(price)
        outcomes = send_for_each(market, "open_bidding", in_pages(ids), None, price=units, seats=seats)
        return await report(outcomes, "task", "opened", json)


@app.command
async def bid(id: TaskId, price: Amount, /, *, client: Client = DEFAULT_CLIENT) -> None:
    """Take a seat by hand, or lower your bid, and print the id of the seat's job.

    Args:
        price: What to be paid, in tokens.
    """
    async with client.connect_async() as market:
        print((await market.send("place_bid", task=id, price=market.token.to_units(price)))["job"])


@app.command
async def reset(ids: Ids, /, *, json: Json = False, client: Client = DEFAULT_CLIENT) -> int:
    """Ready tasks for another round: ones that are taking bids, have failed or were cancelled."""
    async with client.connect_async() as market:
        return await report(reset_tasks(market, ids), "task", "reset", json)


for command in (
    ("withdraw-bid", "withdraw_bid", "left", "Free your seats."),
    ("close-bidding", "close_bidding", "started", "Start the work now, with the bids that there are."),
    ("complete", "complete_task", "completed", "Approve every result of these tasks, without comparing them."),
    ("fail-bids", "failed_bids", "cancelled", f"Cancel tasks that drew too few bids in time. {BY_THE_SERVER}"),
    ("mark-submitted", "mark_as_submitted", "moved on", f"Move on tasks with enough results. {BY_THE_SERVER}"),
    ("mark-failed", "mark_as_failed", "failed", f"Fail tasks that ended with too few results. {BY_THE_SERVER}"),
):
    add_command(app, *command)

_CANCEL = "Call off tasks that are taking bids. The escrow comes back."
_CLOSE = "Take back the rent of finished tasks and their jobs. Their payloads and results are deleted."
add_command(app, "cancel", "cancel_bid", "called off", _CANCEL)
add_command(app, "close", "close_task", "closed", _CLOSE)
