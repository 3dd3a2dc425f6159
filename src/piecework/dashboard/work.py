"""Jobs and tasks: their lists, one of each in full, and their attachments as files."""

from dataclasses import dataclass
from typing import Any, Final, get_args

from aiohttp import web

from piecework.dashboard.evidence import EvidenceItem, answer, differing_lines, gather, preview
from piecework.dashboard.page_request import Context, PageRequest, checked
from piecework.dashboard.rendering import security_headers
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
    evidence_item: EvidenceItem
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
    # A queue keeps counts only by state, so under any other filter the tabs show no counts.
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


async def _timeline(request: PageRequest, noun: str) -> tuple[int, Context]:
    """The id in the path, and what a page shows of its events. They outlive a job or a task that was closed."""
    query = checked(GetHistory, {noun: request.params["id"]})
    id, events = getattr(query, noun), list[tuple[int, Event]]()
    async for history in pages(request.read, query):
        events += [(moment.time_ms, event) for moment in history.moments for event in moment.events]
    if not events:
        raise Refused("not_found", f"there is no {noun} {id}.")
    return id, {"id": id, "events": events[-_MOST_EVENTS:], "earlier": max(0, len(events) - _MOST_EVENTS)}


async def job(request: PageRequest) -> Context:
    id, timeline = await _timeline(request, "job")
    for job, evidence_items in await gather(request.read, (id,)):
        (queue,) = (await request.read(ListQueues(job.queue))).queues
        return {"job": job, "terms": queue.terms, "evidence_items": evidence_items, **timeline}
    return {"job": None, **timeline}


async def task(request: PageRequest) -> Context:
    id, timeline = await _timeline(request, "task")
    found = await request.read(ListTasks(ids=(id,), include=("task_payloads",)))
    if not found.tasks:
        return {"task": None, **timeline}
    task = found.tasks[0]
    seats = await request.read(ListJobs(ids=task.jobs)) if task.jobs else Records()
    payload = found.task_payloads.get(id)
    # Once bidding is over, a worker may read the task's payload only by way of its own job.
    own_job = next((job.id for job in reversed(seats.jobs) if payload is None and job.worker == request.me), None)
    if own_job is not None:
        payload = (await request.read(ListJobs(ids=(own_job,), include=("task_payloads",)))).task_payloads.get(id)
    results = []
    for job in [job for job in seats.jobs if job.result_hash][-_MOST_COMPARED:]:
        page = await request.read(ListJobs(ids=(job.id,), include=("results",)))
        results.append((job, EvidenceItem("Result", "results", job.result_hash or b"", page.results.get(job.id))))
    return {
        "task": task,
        "seats": sorted(seats.jobs, key=lambda job: (job.reward, job.id)),
        "payload": task.payload_hash and EvidenceItem("Payload", "task_payloads", task.payload_hash, payload),
        "uncompared": sum(job.result_hash is not None for job in seats.jobs) - len(results),
        "own_job": own_job,
        "results": _compare(results),
        **timeline,
    }


def _compare(results: list[tuple[Job, EvidenceItem]]) -> list[Compared]:
    readable = {
        job.id: evidence_item.attachment for job, evidence_item in results if evidence_item.attachment is not None
    }
    if len(readable) < 2:
        return [Compared(job, evidence_item) for job, evidence_item in results]
    answers = {id: answer(attachment) for id, attachment in readable.items()}
    groups = {id: tuple(other for other in answers if answers[other] == answers[id]) for id in answers}
    ranked = sorted(set(groups.values()), key=lambda group: (-len(group), group))
    leading = preview(readable[ranked[0][0]])

    def compared(job: Job, evidence_item: EvidenceItem) -> Compared:
        if job.id not in groups:
            return Compared(job, evidence_item)
        rank = ranked.index(groups[job.id])
        differing = differing_lines(preview(readable[job.id]), leading) if rank else ()
        return Compared(job, evidence_item, chr(ord("A") + rank), len(groups[job.id]), frozenset(differing))

    return [compared(job, evidence_item) for job, evidence_item in results]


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
    headers = {**security_headers(), "content-disposition": f'attachment; filename="{name}"'}
    return web.Response(body=attachment[HEADER_BYTES:], content_type="application/octet-stream", headers=headers)
