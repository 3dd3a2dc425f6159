"""How jobs and tasks are found and shown."""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any, Final

from cyclopts import Parameter, validators
from msgspec.structs import replace

from piecework.cli.names import Names, address_of
from piecework.cli.options import Id, Name, Who
from piecework.cli.output import Table, print_json_array, print_table, safe, say
from piecework.cli.values import preview, value_json
from piecework.protocol.attachments import BadAttachment, WrongHash, unpack
from piecework.protocol.errors import Refused
from piecework.protocol.events import Moment
from piecework.protocol.json_form import to_json
from piecework.protocol.limits import MAX_PAGE
from piecework.protocol.queries import GetHistory, ListJobs, ListTasks
from piecework.protocol.records import Job, Task
from piecework.protocol.replies import Records, Reply
from piecework.protocol.units import Token, show_duration

if TYPE_CHECKING:
    from piecework.client.blocking import Market

_LAST_DATE_MS: Final = 253_402_000_000_000


def show_time(time_ms: int) -> str:
    """In this machine's time zone. A job can be put off until long after the calendar's last year."""
    return f"{datetime.fromtimestamp(time_ms // 1000):%Y-%m-%d %H:%M:%S}" if time_ms < _LAST_DATE_MS else "never"


def time_left(record: Job | Task, reply: Reply) -> str | None:
    if not record.due_ms:
        return None
    left_ms = record.due_ms + reply.outage_ms - reply.now_ms
    return f"in {show_duration(left_ms // 1000 * 1000 or left_ms)}" if left_ms >= 0 else "passed"


def show_deadline(record: Job | Task, reply: Reply) -> str | None:
    return f"{show_time(record.due_ms + reply.outage_ms)} ({time_left(record, reply)})" if record.due_ms else None


def record_json(record: Job | Task, reply: Reply, token: Token) -> dict[str, Any]:
    fields: dict[str, Any] = to_json(record, token.to_text)
    return fields | {"due_ms": record.due_ms + reply.outage_ms if record.due_ms else None}


# Lists


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Filters:
    queue: Name | None = None
    """Only in this queue."""

    kind: Name | None = None
    """Only of this kind."""

    creator: Who | None = None
    """Only those of this address or local key."""

    mine: bool = False
    """Only those that this key created."""

    before: Id | None = None
    """Only those with a lower id, which gives the next page."""

    limit: Annotated[int, Parameter(validator=validators.Number(gte=1))] = 50
    """The most to list."""

    all: bool = False
    """List every one, with no limit."""

    def fields(self, own_address: str) -> dict[str, Any]:
        creator = address_of(self.creator) if self.creator else own_address if self.mine else None
        return {"queue": self.queue, "kind": self.kind, "creator": creator, "before": self.before}


NO_FILTERS: Final = Filters()


def pages(market: "Market", query: ListJobs | ListTasks, limit: int | None = None) -> Iterator[Records]:
    """Newest first, until there are no more or `limit` have been asked for."""
    left = float("inf") if limit is None else limit
    while left > 0:
        query = replace(query, limit=int(min(left, MAX_PAGE)))
        page = market.read(query)
        yield page
        if page.next is None:
            return
        left -= query.limit
        query = replace(query, before=page.next)
    if market.read(replace(query, limit=1)).next is not None:
        say(f"There are more: add --before {query.before}, or --all.")


def print_listing(
    market: "Market",
    query: ListJobs | ListTasks,
    filters: Filters,
    table: Table | None,
    row: Callable[[Any, Reply], Sequence[object]],
) -> None:
    """As `table`, or as JSON without one."""
    found = ((page.jobs or page.tasks, page) for page in pages(market, query, None if filters.all else filters.limit))
    if table is None:
        print_json_array(record_json(record, page, market.token) for records, page in found for record in records)
        return
    for records, page in found:
        table.print([row(record, page) for record in records])
    if not table.rows:
        say(f"No {'jobs' if isinstance(query, ListJobs) else 'tasks'} match.")


# One job or task


def moments(market: "Market", query: GetHistory) -> Iterator[Moment]:
    while True:
        page = market.read(query)
        yield from page.moments
        if page.next is None:
            return
        query = replace(query, after=page.next)


def timeline_of(market: "Market", noun: str, id: int) -> list[Moment]:
    """It outlives the record, so an empty one means that there never was one."""
    subject: dict[str, Any] = {noun: id}
    if not (timeline := list(moments(market, GetHistory(**subject)))):
        raise Refused("not_found", f"{noun} {id} does not exist. See: piecework {noun} list")
    return timeline


def timeline_json(timeline: list[Moment], token: Token) -> list[dict[str, Any]]:
    return [
        {"time_ms": moment.time_ms, **to_json(event, token.to_text)} for moment in timeline for event in moment.events
    ]


def print_timeline(timeline: list[Moment], token: Token, names: Names, *, with_jobs: bool = False) -> None:
    rows = [
        (
            show_time(moment.time_ms),
            (event.detail or "" if event.what == "task_moved" else event.what).replace("_", " "),
            names.brief(event.address),
            token.to_text(event.amount) if event.amount else None,
            *([event.job or None] if with_jobs else []),
        )
        for moment in timeline
        for event in moment.events
    ]
    print()
    print_table(("time", "what", "who", "amount", *["job"] * with_jobs), rows, right=("amount", "job"))


@dataclass(frozen=True)
class Part:
    """A payload, result, error or reason. `missing` says why there is no `value`."""

    name: str
    value: Any = None
    missing: str | None = None

    def json(self) -> dict[str, Any]:
        return {f"{self.name}_missing": self.missing} if self.missing else value_json(self.name, self.value)

    def print(self) -> None:
        # The bar keeps a user's lines from passing as the command's own.
        text = textwrap.indent(safe(preview(self.value), lines=True).removesuffix("\n"), "  | ", lambda _: True)
        print(f"\n{self.name}: {self.missing}" if self.missing else f"\n{self.name}:\n{text}")


def read_parts(market: "Market", record: Job | Task, *wanted: str) -> list[Part]:
    """Those of the named parts that it has. Each is read alone, because one can fill a reply."""
    task = record.id if isinstance(record, Task) else record.task
    listing = ListTasks if isinstance(record, Task) else ListJobs
    parts = []
    for name in wanted:
        if (hash := getattr(record, f"{name}_hash")) is None:
            continue
        role: Any = "task_payloads" if name == "payload" and task else f"{name}s"
        page = market.read(listing(ids=(record.id,), include=(role,)))
        attachment = getattr(page, role).get(task if role == "task_payloads" else record.id)
        if attachment is None:
            parts.append(Part(name, missing="not for this key to see"))
            continue
        try:
            parts.append(Part(name, unpack(attachment, hash)))
        except WrongHash:
            # A job that was given back again in between has a newer error, which is no fault of the market's.
            if not page.jobs or getattr(page.jobs[0], f"{name}_hash") == hash:
                raise
            parts += read_parts(market, page.jobs[0], name)
        except BadAttachment as error:
            parts.append(Part(name, missing=f"unreadable: {error}"))
    return parts
