"""Jobs and tasks: their lists, one of each in full, and their attachments as files."""

from dataclasses import dataclass
from typing import Any, Final, get_args

from aiohttp import web

from piecework.dashboard.evidence import Exhibit, answer, differing_lines, gather, preview
from piecework.dashboard.page_request import Context, PageRequest, checked
from piecework.dashboard.rendering import guard_headers
from piecework.protocol.attachments import BYTES, HEADER_BYTES, JSON, SALT_BYTES, TEXT
from piecework.protocol.errors import Refused
from piecework.protocol.events import Event
from piecework.protocol.paging import pages
from piecework.protocol.queries import GetHistory, ListJobs, ListQueues, ListTasks
from piecework.protocol.records import Job, JobState, TaskState
from piecework.protocol.replies import Records

_PAGE: Final = 50
_MOST_EVENTS: Final = 1000
_MOST_COMPARED: Final = 6
_EXTENSIONS: Final = {JSON: "json", TEXT: "txt", BYTES: "bin"}


@dataclass(frozen=True)
class Compared:
    """A task's result. Those with the same `letter` agree, and A has the most support."""

    job: Job
    exhibit: Exhibit
    letter: str | None = None
    support: int = 0
    differing: frozenset[int] = frozenset()


async def _listing(request: PageRequest, declared: type[ListJobs | ListTasks], states: Any, *facets: str) -> Context:
    filters, state = request.given(*facets), request.params.get("state")
    fields = {**filters, **request.given("before"), "states": [state] if state else [], "limit": _PAGE}
    query: ListJobs | ListTasks = checked(declared, fields)
    page = await request.read(query)
    queues = (await request.read(ListQueues())).queues
    noun = "jobs" if declared is ListJobs else "tasks"
    # The queues count by state, and by nothing else.
    counted = [getattr(queue, noun) for queue in queues if query.queue in (None, queue.name)]
    counts = {state: sum(each[state] for each in counted) for state in get_args(states)}
    return {
        "page": page,
        "filters": filters,
        "facets": facets,
        "state": state,
        "counts": counts if filters.keys() <= {"queue"} else dict.fromkeys(counts),
        "queue_names": [queue.name for queue in queues],
    }


async def jobs(request: PageRequest) -> Context:
    return await _listing(request, ListJobs, JobState, "queue", "kind", "creator", "worker")


async def tasks(request: PageRequest) -> Context:
    return await _listing(request, ListTasks, TaskState, "queue", "kind", "creator")


async def _timeline(request: PageRequest, noun: str) -> tuple[int, list[tuple[int, Event]]]:
    """The id in the path, and its events. They outlive a job or a task that was closed."""
    query = checked(GetHistory, {noun: request.params["id"]})
    id, events = getattr(query, noun), list[tuple[int, Event]]()
    async for history in pages(request.read, query):
        events += [(moment.time_ms, event) for moment in history.moments for event in moment.events]
    if not events:
        raise Refused("not_found", f"there is no {noun} {id}.")
    return id, events


def _shown(events: list[tuple[int, Event]]) -> Context:
    return {"events": events[-_MOST_EVENTS:], "earlier": max(0, len(events) - _MOST_EVENTS)}


async def job(request: PageRequest) -> Context:
    id, events = await _timeline(request, "job")
    for job, exhibits in await gather(request.read, (id,)):
        (queue,) = (await request.read(ListQueues(job.queue))).queues
        return {"id": id, "job": job, "terms": queue.terms, "exhibits": exhibits, **_shown(events)}
    return {"id": id, "job": None, **_shown(events)}


async def task(request: PageRequest) -> Context:
    id, events = await _timeline(request, "task")
    found = await request.read(ListTasks(ids=(id,), include=("task_payloads",)))
    if not found.tasks:
        return {"id": id, "task": None, **_shown(events)}
    task = found.tasks[0]
    seats = await request.read(ListJobs(ids=task.jobs)) if task.jobs else Records()
    payload = found.task_payloads.get(id)
    # A seat's worker sees the payload through its job.
    own_job = next((job.id for job in reversed(seats.jobs) if payload is None and job.worker == request.me), None)
    if own_job is not None:
        payload = (await request.read(ListJobs(ids=(own_job,), include=("task_payloads",)))).task_payloads.get(id)
    results = []
    for job in [job for job in seats.jobs if job.result_hash][-_MOST_COMPARED:]:
        page = await request.read(ListJobs(ids=(job.id,), include=("results",)))
        results.append((job, Exhibit("Result", "results", job.result_hash or b"", page.results.get(job.id))))
    return {
        "id": id,
        "task": task,
        "seats": sorted(seats.jobs, key=lambda job: (job.reward, job.id)),
        "payload": task.payload_hash and Exhibit("Payload", "task_payloads", task.payload_hash, payload),
        "uncompared": sum(job.result_hash is not None for job in seats.jobs) - len(results),
        "own_job": own_job,
        "results": _compare(results),
        **_shown(events),
    }


def _compare(results: list[tuple[Job, Exhibit]]) -> list[Compared]:
    readable = {job.id: exhibit.attachment for job, exhibit in results if exhibit.attachment is not None}
    if len(readable) < 2:
        return [Compared(job, exhibit) for job, exhibit in results]
    answers = {id: answer(attachment) for id, attachment in readable.items()}
    camps = {id: tuple(other for other in answers if answers[other] == answers[id]) for id in answers}
    ranked = sorted(set(camps.values()), key=lambda camp: (-len(camp), camp))
    leading = preview(readable[ranked[0][0]])

    def compared(job: Job, exhibit: Exhibit) -> Compared:
        if job.id not in camps:
            return Compared(job, exhibit)
        rank = ranked.index(camps[job.id])
        differing = differing_lines(preview(readable[job.id]), leading) if rank else ()
        return Compared(job, exhibit, chr(ord("A") + rank), len(camps[job.id]), frozenset(differing))

    return [compared(job, exhibit) for job, exhibit in results]


async def download(request: PageRequest) -> web.Response:
    """The exact bytes, in a form that no browser opens as a page."""
    noun, role = request.params["noun"], request.params["role"]
    if noun not in ("jobs", "tasks"):
        raise Refused("not_found", "only jobs and tasks have attachments.")
    declared: type[ListJobs | ListTasks] = ListTasks if noun == "tasks" else ListJobs
    query: ListJobs | ListTasks = checked(declared, {"ids": [request.params["id"]], "include": [role]})
    found: dict[int, bytes] = getattr(await request.read(query), role)
    if not found:
        raise Refused("not_found", "there is no such attachment that your key may read.")
    (attachment,) = found.values()
    what = role.removeprefix("task_").removesuffix("s")
    name = f"{noun.removesuffix('s')}-{query.ids[0]}-{what}.{_EXTENSIONS[attachment[SALT_BYTES]]}"
    headers = {**guard_headers(), "content-disposition": f'attachment; filename="{name}"'}
    return web.Response(body=attachment[HEADER_BYTES:], content_type="application/octet-stream", headers=headers)
