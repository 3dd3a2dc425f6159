"""One box for an id, a kind, a member, a run or an idempotency key. Jobs are found by an index, never by a scan."""

from contextlib import suppress
from typing import Any, Final

from piecework.dashboard.names import address_of
from piecework.dashboard.page_request import Context, PageRequest, checked
from piecework.protocol.errors import Refused
from piecework.protocol.limits import MAX_PAGE
from piecework.protocol.queries import ListJobs, ListQueues, ListRuns, ListTasks
from piecework.protocol.records import Job, Task

_NEWEST: Final = 10


async def search(request: PageRequest) -> Context:
    text = request.params.get("q", "")
    queues = (await request.read(ListQueues())).queues
    readings: list[dict[str, Any]] = [
        {"ids": [text.removeprefix("#")], "closed": True},
        {"kind": text, "limit": _NEWEST, "closed": True},
    ]
    if request.me is not None:
        readings += [{"keys": [text], "queue": queue.name, "creator": request.me} for queue in queues]
    jobs: dict[int, Job] = {}
    tasks: dict[int, Task] = {}
    for fields in readings:
        # Text that cannot be an id may still be a kind or a key.
        with suppress(Refused):
            jobs |= {job.id: job for job in (await request.read(checked(ListJobs, fields))).jobs}
            tasks |= {task.id: task for task in (await request.read(checked(ListTasks, fields))).tasks}
    runs = (await request.read(ListRuns(limit=MAX_PAGE))).runs if text else []
    return {
        "text": text,
        "address": await address_of(request, text),
        "queue": next((queue.name for queue in queues if queue.name == text), None),
        "runs": [run for run in runs if text == run.kind or text.lower() in (run.name or "").lower()][:_NEWEST],
        "jobs": list(jobs.values()),
        "tasks": list(tasks.values()),
    }
