"""How jobs and tasks are shown."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any, Final

from cyclopts import Parameter, validators
from msgspec.structs import replace

from piecework.cli.options import Id, Name, Who
from piecework.cli.output import Table, print_fields, print_json, print_json_array, print_table, quoted, say
from piecework.cli.values import preview, value_json
from piecework.client.inspection import Part, events_of, read_parts
from piecework.client.names import Names
from piecework.protocol.attachments import PARTS_NEED
from piecework.protocol.errors import UsageError
from piecework.protocol.json_form import to_json
from piecework.protocol.limits import MAX_PAGE
from piecework.protocol.queries import ListJobs, ListTasks
from piecework.protocol.records import Job, Task
from piecework.protocol.replies import Reply, Seen
from piecework.protocol.units import Token, show_duration

if TYPE_CHECKING:
    from piecework.client.blocking import Market

_LAST_DATE_MS: Final = 253_402_000_000_000
_USUAL_LIMIT: Final = 50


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


def show_age(age_ms: int) -> str:
    unit_ms = 1000 if age_ms < 60_000 else 60_000
    return show_duration(max(1000, age_ms // unit_ms * unit_ms))


def show_last_seen(seen: Seen, reply: Reply) -> str:
    return "online" if seen.online else f"{show_age(reply.now_ms - seen.last_seen_ms)} ago"


def show_pairs(pairs: Mapping[str, str | float] | None) -> str | None:
    """Needs or offers, as they are written on the command line."""
    # The SDK adds one need and one offer by itself, to keep files from workers that are too old for them.
    chosen = (pair for pair in (pairs or {}).items() if pair not in PARTS_NEED.items())
    shown = {name: value if isinstance(value, str) else f"{value:.15g}" for name, value in chosen}
    return " ".join(f"{name}={value}" for name, value in shown.items()) or None


def record_json(record: Job | Task, reply: Reply, token: Token) -> dict[str, Any]:
    fields: dict[str, Any] = to_json(record, token.to_text)
    return fields | {"due_ms": record.due_ms + reply.outage_ms if record.due_ms else None}


# Lists

OF_STATE: Final = Parameter(metavar="STATE", help="Only in this state. Give it again for several.")


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Filters:
    queue: Name | None = None
    """Only in this queue."""

    kind: Name | None = None
    """Only of this kind."""

    creator: Who | None = None
    """Only those that this member created."""

    mine: bool = False
    """Only those that your account created."""

    before: Id | None = None
    """Only those with a lower id, which gives the next page."""

    limit: Annotated[int, Parameter(validator=validators.Number(gte=1))] | None = None
    """The most to list. Default: 50."""

    all: bool = False
    """List every one, whatever --limit says."""

    def fields(self, market: "Market") -> dict[str, Any]:
        creator = market.address_of(self.creator) if self.creator else market.account if self.mine else None
        if self.mine and creator != market.account:
            raise UsageError(f"give either --mine or --creator, since {self.creator} is not your account.")
        return {"queue": self.queue, "kind": self.kind, "creator": creator, "before": self.before}


NO_FILTERS: Final = Filters()


def print_listing(
    market: "Market",
    query: ListJobs | ListTasks,
    filters: Filters,
    table: Table | None,
    row: Callable[[Any, Reply], Sequence[object]],
) -> None:
    """As `table`, or as JSON without one."""
    if filters.all and filters.limit:
        # This is no error, because a list that its limit has cut short advises adding --all.
        say("--all lists every one, so --limit does not apply.")
    found = _first(market, query, sys.maxsize if filters.all else filters.limit or _USUAL_LIMIT)
    if table is None:
        print_json_array(record_json(record, page, market.token) for records, page in found for record in records)
        return
    for records, page in found:
        table.print([row(record, page) for record in records])
    if not table.rows:
        say(f"No {'jobs' if isinstance(query, ListJobs) else 'tasks'} match.")


def _first(market: "Market", query: ListJobs | ListTasks, limit: int) -> Iterator[tuple[Sequence[Job | Task], Reply]]:
    last_id = None
    # One more than the limit is asked for, to learn whether there are more.
    for page in market.pages(replace(query, limit=min(limit + 1, MAX_PAGE))):
        records: Sequence[Job | Task] = page.jobs or page.tasks
        if shown := records[:limit]:
            last_id = shown[-1].id
            yield shown, page
        if (limit := limit - len(records)) < 0:
            say(f"There are more: add --before {last_id}, or --all.")
            return


# One job or task


def part_json(part: Part) -> dict[str, Any]:
    return {f"{part.name}_missing": part.missing} if part.missing else value_json(part.name, part.value)


class Details:
    """What `job show` and `task show` have in common. `record` is None once it has been closed."""

    def __init__(self, market: "Market", noun: str, id: int, *parts: str) -> None:
        self._noun, self._id, self.token, self.names = noun, id, market.token, market.names
        self.reply = market.read(ListJobs(ids=(id,)) if noun == "job" else ListTasks(ids=(id,)))
        found: list[Any] = self.reply.jobs or self.reply.tasks
        self.record = found[0] if found else None
        self._parts = read_parts(market, self.record, *parts) if self.record else []
        self._events = events_of(market, noun, id, self.record)

    def print_json(self, **more: object) -> None:
        fields = record_json(self.record, self.reply, self.token) if self.record else {"id": self._id, "state": "gone"}
        for part in self._parts:
            fields |= part_json(part)
        timeline = [
            {"time_ms": time_ms, **to_json(event, self.token.to_text), **({"cause": cause} if cause else {})}
            for time_ms, event, cause in self._events
        ]
        print_json(fields | more | {"timeline": timeline})

    def print_record(self, fields: Callable[[Any, Reply, Token, Names], dict[str, object]], **more: object) -> None:
        found = fields(self.record, self.reply, self.token, self.names) if self.record else {"state": "gone"}
        print_fields({self._noun: self._id, **found, **more})
        for part in self._parts:
            text = quoted(preview(part.value))
            print(f"\n{part.name}: {part.missing}" if part.missing else f"\n{part.name}:\n{text}")

    def print_timeline(self) -> None:
        with_jobs = self._noun == "task"
        rows = [
            (
                show_time(time_ms),
                (event.detail or "" if event.what == "task_moved" else event.what).replace("_", " ")
                + (f", as {cause}" if cause else ""),
                "(the market)" if cause else self.names.brief(event.address),
                self.token.to_text(event.amount) if event.amount else None,
                *([event.job or None] if with_jobs else []),
            )
            for time_ms, event, cause in self._events
        ]
        print()
        print_table(("time", "what", "who", "amount", *["job"] * with_jobs), rows, right=("amount", "job"))
