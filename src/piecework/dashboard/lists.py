"""The lists of jobs, tasks and schedules."""

from typing import Any, Final, get_args

from piecework.dashboard.names import address_of
from piecework.dashboard.page_request import Context, PageRequest, checked
from piecework.protocol.errors import Refused
from piecework.protocol.queries import ListJobs, ListQueues, ListSchedules, ListTasks
from piecework.protocol.records import JobState, TaskState
from piecework.protocol.replies import Records

_PAGE: Final = 50


async def _understood(request: PageRequest, filters: dict[str, str]) -> tuple[dict[str, str], str | None]:
    """The filters as a query takes them, or else why nothing can match them."""
    fields = dict(filters)
    for facet, text in filters.items():
        try:
            if facet not in ("creator", "worker"):
                checked(ListJobs, {facet: text})
                continue
        except Refused:
            return {}, f"No {facet} is called “{text[:80]}”. The name of a {facet} is one word, such as word-count."
        try:
            address = await address_of(request, text)
        except Refused as refusal:
            return {}, refusal.message
        if address is None:
            return {}, f"No member is called “{text[:80]}”. Give a name, or an address in full or as it is shown here."
        fields[facet] = address
    return fields, None


async def _listing(request: PageRequest, declared: type[ListJobs | ListTasks], states: Any, *facets: str) -> Context:
    filters, state = request.given(*facets), request.params.get("state")
    if state not in (None, *get_args(states)):
        raise Refused("invalid", f"a state is one of {', '.join(get_args(states))}.")
    fields, hint = await _understood(request, filters)
    query: ListJobs | ListTasks = checked(
        declared, {**fields, **request.given("before"), "states": [state] if state else [], "limit": _PAGE}
    )
    page = Records() if hint else await request.read(query)
    queues = (await request.read(ListQueues())).queues
    noun = "jobs" if declared is ListJobs else "tasks"
    # A queue keeps counts only by state, so under any other filter the tabs show no counts.
    counted = [getattr(queue, noun) for queue in queues if filters.get("queue") in (None, queue.name)]
    counts = {state: sum(each[state] for each in counted) for state in get_args(states)}
    return {
        "page": page,
        "hint": hint,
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


async def schedules(request: PageRequest) -> Context:
    return {"page": await request.read(checked(ListSchedules, request.given("after"))), "changes_unlogged": True}
