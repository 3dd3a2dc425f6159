"""The lists of jobs, tasks and schedules."""

from typing import Final, Literal, get_args

from piecework.dashboard.names import address_of
from piecework.dashboard.page_request import Context, PageRequest, checked
from piecework.protocol.errors import Refused
from piecework.protocol.queries import ListJobs, ListQueues, ListSchedules, ListTasks
from piecework.protocol.records import JobState, Queue, TaskState
from piecework.protocol.replies import Records

Noun = Literal["jobs", "tasks"]

_PAGE: Final = 50
_STATES: Final = {"jobs": get_args(JobState), "tasks": get_args(TaskState)}


def count_by_state(queues: list[Queue], noun: Noun) -> dict[str, int]:
    """Closed ones count in the state that they were closed in."""
    counts = [getattr(queue, field) for queue in queues for field in (noun, f"closed_{noun}")]
    return {state: sum(each.get(state, 0) for each in counts) for state in _STATES[noun]}


async def _understood(
    request: PageRequest, filters: dict[str, str], queues: list[Queue]
) -> tuple[dict[str, str], str | None]:
    """The filters as a query takes them, or else why nothing can match them."""
    fields = dict(filters)
    for facet, text in filters.items():
        if facet == "queue" and all(queue.name != text for queue in queues):
            return {}, f"No queue is called “{text[:80]}”."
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


async def _listing(request: PageRequest, noun: Noun, *facets: str) -> Context:
    filters, state = request.given(*facets), request.params.get("state")
    if state not in (None, *_STATES[noun]):
        raise Refused("invalid", f"a state is one of {', '.join(_STATES[noun])}.")
    queues = (await request.read(ListQueues())).queues
    fields, hint = await _understood(request, filters, queues)
    given = {**fields, **request.given("before"), "states": [state] if state else [], "limit": _PAGE, "closed": True}
    query = checked(ListJobs, given) if noun == "jobs" else checked(ListTasks, given)
    page = Records() if hint else await request.read(query)
    # A queue keeps counts only by state, so under any other filter the tabs show no counts.
    counts = count_by_state([queue for queue in queues if filters.get("queue") in (None, queue.name)], noun)
    return {
        "page": page,
        "hint": hint,
        "filters": filters,
        "facets": facets,
        "state": state,
        "counts": counts if filters.keys() <= {"queue"} else dict.fromkeys(counts),
    }


async def jobs(request: PageRequest) -> Context:
    return await _listing(request, "jobs", "queue", "kind", "creator", "worker")


async def tasks(request: PageRequest) -> Context:
    return await _listing(request, "tasks", "queue", "kind", "creator")


async def schedules(request: PageRequest) -> Context:
    return {"page": await request.read(checked(ListSchedules, request.given("after"))), "changes_unlogged": True}
