"""One box for an id, a kind, an address or an idempotency key. Each is a look-up in an index, never a scan."""

from contextlib import suppress
from typing import Any, Final

from piecework.dashboard.page_request import Context, PageRequest, checked
from piecework.protocol.errors import Refused
from piecework.protocol.keys import public_key
from piecework.protocol.queries import ListJobs, ListQueues, ListTasks
from piecework.protocol.records import Job, Task

_NEWEST: Final = 10


async def search(request: PageRequest) -> Context:
    text = request.params.get("q", "")
    queues = (await request.read(ListQueues())).queues
    readings: list[dict[str, Any]] = [{"ids": [text.removeprefix("#")]}, {"kind": text, "limit": _NEWEST}]
    if request.me is not None:
        readings += [{"keys": [text], "queue": queue.name, "creator": request.me} for queue in queues]
    jobs: dict[int, Job] = {}
    tasks: dict[int, Task] = {}
    for fields in readings:
        # Text that cannot be an id may still be a kind or a key.
        with suppress(Refused):
            jobs |= {job.id: job for job in (await request.read(checked(ListJobs, fields))).jobs}
            tasks |= {task.id: task for task in (await request.read(checked(ListTasks, fields))).tasks}
    address = None
    with suppress(Refused):
        address = public_key(text[:45]) and text
    return {
        "text": text,
        "address": address,
        "queue": next((queue.name for queue in queues if queue.name == text), None),
        "jobs": list(jobs.values()),
        "tasks": list(tasks.values()),
    }
