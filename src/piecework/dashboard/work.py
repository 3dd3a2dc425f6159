"""One job or one task in full."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from heapq import nsmallest
from typing import Final, NamedTuple

from piecework.dashboard.evidence.comparison import compare
from piecework.dashboard.evidence.items import evidence_of, inputs_of, item_of
from piecework.dashboard.evidence.pieces import Holder
from piecework.dashboard.page_request import Context, PageRequest, checked
from piecework.dashboard.runs import run_that_failed
from piecework.protocol.errors import Refused
from piecework.protocol.events import Event
from piecework.protocol.paging import pages
from piecework.protocol.queries import ExplainWait, GetHistory, GetNews, ListJobs, ListQueues, ListTasks
from piecework.protocol.records import Job
from piecework.protocol.replies import News, Records, Waiting
from piecework.protocol.wording import with_causes

_MOST_EVENTS: Final = 1000
_MOST_COMPARED: Final = 6
_MOST_INPUTS: Final = 10
_MOST_LINKED: Final = 20
_LOG_LINES: Final = 200


class Step(NamedTuple):
    """An event, the attempt of its job in which it happened, and its cause if it was the market's doing."""

    time_ms: int
    event: Event
    attempt: int
    cause: str | None

    @property
    def ends_attempt(self) -> bool:
        return self.event.what in ("gave_back", "timed_out") and self.event.detail != "unstarted"


def _numbered(events: Iterable[tuple[int, Event, str | None]]) -> Iterator[Step]:
    attempts: dict[int, int] = {}
    for time_ms, event, cause in events:
        yield (step := Step(time_ms, event, attempts.setdefault(event.job, 1), cause))
        attempts[event.job] += step.ends_attempt


async def _events(request: PageRequest, noun: str) -> tuple[int, list[tuple[int, Event]]]:
    """The id in the path, and its events with their times. They outlive a job or a task that was closed."""
    query = checked(GetHistory, {noun: request.params["id"]})
    id, events = getattr(query, noun), list[tuple[int, Event]]()
    async for history in pages(request.read, query):
        events += [(moment.time_ms, event) for moment in history.moments for event in moment.events]
    if not events:
        raise Refused("not_found", f"there is no {noun} {id}.")
    return id, events


async def _timeline(request: PageRequest, id: int, events: list[tuple[int, Event]], found: Records) -> Context:
    work = found.jobs[0] if found.jobs else found.tasks[0] if found.tasks else None
    terms = (await request.read(ListQueues(work.queue))).queues[0].terms if work else None
    steps = list(_numbered(with_causes(events, work, terms)))
    return {"id": id, "steps": steps[-_MOST_EVENTS:], "earlier": max(0, len(steps) - _MOST_EVENTS)}


async def _wait(request: PageRequest, asked: ExplainWait) -> Waiting | None:
    with suppress(Refused):
        return await request.read(asked)
    return None


async def _news(request: PageRequest, id: int) -> News | None:
    """The progress and the end of the log, or the lines from `?line=` on. None if the visitor may not see them."""
    start = checked(GetNews, {"job": id, "after": request.params.get("line", 0)}).after
    try:
        news = await request.read(GetNews(id, start))
        while "line" not in request.params and (more := await request.read(GetNews(id, news.next_line))).lines:
            news.lines = news.lines[-_LOG_LINES:] + more.lines
            news.next_line = more.next_line
    except Refused:
        return None
    if "line" not in request.params:
        news.lines = news.lines[-_LOG_LINES:]
        news.first_line = news.next_line - len(news.lines)
    return news


async def _jobs(request: PageRequest, ids: tuple[int, ...]) -> list[Job]:
    return (await request.read(ListJobs(ids=ids, closed=True))).jobs if ids else []


async def job(request: PageRequest) -> Context:
    id, events = await _events(request, "job")
    found = await request.read(ListJobs(ids=(id,), closed=True))
    timeline = await _timeline(request, id, events, found)
    for job, evidence_items in await evidence_of(request, found.jobs):
        # The index only says which jobs to ask for. Each of them names this one in its record.
        later = nsmallest(_MOST_LINKED, request.service.engine.market.book.dependents.get(id, ()))
        return {
            "job": job,
            "is_closed": bool(found.closed_jobs),
            "run": await run_that_failed(request, job) if found.closed_jobs and job.state == "expired" else None,
            "evidence_items": evidence_items,
            "input_items": await inputs_of(request, [job], _MOST_INPUTS),
            "wait": await _wait(request, ExplainWait(job=id)) if job.state == "open" else None,
            "news": await _news(request, id),
            "inputs": await _jobs(request, job.after[:_MOST_LINKED]),
            "dependents": await _jobs(request, tuple(later)),
            "changes_unlogged": job.state in ("open", "claimed"),
            **timeline,
        }
    return {"job": None, **timeline}


async def task(request: PageRequest) -> Context:
    id, events = await _events(request, "task")
    found = await request.read(ListTasks(ids=(id,), closed=True, include=("task_payloads",)))
    timeline = await _timeline(request, id, events, found)
    if not found.tasks:
        return {"task": None, **timeline}
    task = found.tasks[0]
    seats, payload = await _jobs(request, task.jobs), found.task_payloads.get(id)
    # Once bidding is over, a worker may read the task's payload only by way of its own job.
    own_job = next((job.id for job in reversed(seats) if payload is None and job.worker == request.me), None)
    if own_job is not None:
        payload = (await request.read(ListJobs(ids=(own_job,), include=("task_payloads",)))).task_payloads.get(id)
    answered, is_bidding = [job for job in seats if job.result_hash], task.state == "accepting_bids"
    return {
        "task": task,
        "is_closed": bool(found.closed_tasks),
        "wait": await _wait(request, ExplainWait(task=id)) if is_bidding else None,
        "seats": sorted(seats, key=lambda job: (job.reward, job.id)),
        "payload": task.payload_hash
        and await item_of(request, Holder("task_payloads", id), task.payload_hash, payload),
        "uncompared": max(0, len(answered) - _MOST_COMPARED),
        "own_job": own_job,
        "results": await compare(request, answered[-_MOST_COMPARED:]),
        "changes_unlogged": is_bidding,
        **timeline,
    }
