"""What there is to know about one job or task, beyond its record."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from piecework.client.copies import Copies
from piecework.client.handle import payload_place
from piecework.protocol.attachments import BadAttachment, Role, WrongHash, unpack
from piecework.protocol.errors import Refused
from piecework.protocol.events import Event, Moment
from piecework.protocol.queries import GetHistory, ListJobs, ListQueues, ListTasks
from piecework.protocol.records import Job, Task
from piecework.protocol.wording import with_causes

if TYPE_CHECKING:
    from piecework.client.blocking import Market


class Part(NamedTuple):
    """A payload, result, error or reason. `missing` says why there is no `value`."""

    name: str
    value: Any = None
    missing: str | None = None


def moments(market: "Market", query: GetHistory) -> Iterator[Moment]:
    return (moment for page in market.pages(query) for moment in page.moments)


def timeline_of(market: "Market", noun: str, id: int) -> list[Moment]:
    """A timeline outlives its job or task, so an empty one means that the id was never used."""
    subject: dict[str, Any] = {noun: id}
    if not (timeline := list(moments(market, GetHistory(**subject)))):
        raise Refused("not_found", f"{noun} {id} does not exist. See: piecework {noun} list")
    return timeline


def events_of(market: "Market", noun: str, id: int, record: Job | Task | None) -> list[tuple[int, Event, str | None]]:
    """The timeline as `with_causes` gives it. `record` is None once it has been closed."""
    events = [(moment.time_ms, event) for moment in timeline_of(market, noun, id) for event in moment.events]
    if record is None:
        # A server of an earlier release keeps no closed records, and closes nothing by itself.
        with suppress(Refused):
            page = market.read((ListJobs if noun == "job" else ListTasks)(ids=(id,), closed=True))
            record = page.jobs[0] if page.jobs else page.tasks[0] if page.tasks else None
    terms = market.read(ListQueues(record.queue)).queues[0].terms if record else None
    return list(with_causes(events, record, terms))


def read_parts(market: "Market", record: Job | Task, *wanted: str) -> list[Part]:
    """Those of the named parts that it has. Each is read alone, because one can fill a reply."""
    listing = ListTasks if isinstance(record, Task) else ListJobs
    parts = []
    for name in wanted:
        if (hash := getattr(record, f"{name}_hash")) is None:
            continue
        role, id = payload_place(record) if name == "payload" else (cast(Role, f"{name}s"), record.id)
        page = market.read(listing(ids=(record.id,), include=(role,)))
        attachment = getattr(page, role).get(id)
        if attachment is None:
            parts.append(Part(name, missing="not for this key to see"))
            continue
        try:
            parts.append(Part(name, unpack(attachment, hash, Copies(market._inner.session, role, id))))
        except WrongHash:
            # A job that was given back again in between has a newer error, which is no fault of the market's.
            if not page.jobs or getattr(page.jobs[0], f"{name}_hash") == hash:
                raise
            parts += read_parts(market, page.jobs[0], name)
        except BadAttachment as error:
            parts.append(Part(name, missing=f"unreadable: {error}"))
    return parts
