"""What a person is shown before the browser signs: the jobs by id, what they cost, and which are left out and why."""

from typing import Final, Literal

from msgspec import Struct

from piecework.dashboard.page_request import Context, PageRequest, checked, read_form
from piecework.dashboard.runs import runs_reviewing
from piecework.protocol.costs import cancel_pay, dispute_bond
from piecework.protocol.errors import Refused
from piecework.protocol.limits import MAX_REASON_CHARS
from piecework.protocol.queries import ListJobs, ListQueues
from piecework.protocol.records import Job, JobState, KeyGrant, Terms

Action = Literal["approve", "dispute", "cancel", "for_worker", "for_creator"]

_MOST_BODY_BYTES: Final = 32 * 1024
_STATES: Final[dict[Action, tuple[JobState, ...]]] = {
    "approve": ("submitted",),
    "dispute": ("submitted",),
    "cancel": ("open", "claimed"),
    "for_worker": ("disputed",),
    "for_creator": ("disputed",),
}
_STATE_WORDS: Final[dict[JobState, str]] = {
    "open": "has not started",
    "claimed": "is still running",
    "submitted": "has a result that waits for review",
    "disputed": "is in dispute",
    "completed": "has been paid",
    "expired": "has ended unpaid",
    "cancelled": "has been cancelled",
}


class _Decision(Struct, forbid_unknown_fields=True):
    """`jobs` are ids, with spaces between. There is no "all", which could come to mean more than the button said."""

    action: Action
    jobs: str


async def confirm(request: PageRequest) -> Context:
    asked = await read_form(request.http, _Decision, _MOST_BODY_BYTES)
    if (grant := request.grant) is None:
        raise Refused("unauthenticated", "this session only reads.")
    query = checked(ListJobs, {"ids": asked.jobs.split()})
    found = {job.id: job for job in (await request.read(query)).jobs} if query.ids else {}
    queues = {queue.name: queue.terms for queue in (await request.read(ListQueues())).queues}
    left = grant.left_at(request.node.clock.now_ms())
    jobs, left_out, over_cap, cost = list[Job](), dict[int, str](), list[int](), 0
    for id in dict.fromkeys(query.ids):
        if (job := found.get(id)) is None:
            left_out[id] = "does not exist, or was closed"
        elif why := _why_not(job, queues[job.queue], asked.action, grant):
            left_out[id] = why
        elif left is not None and cost + _cost(job, queues[job.queue], asked.action) > left:
            over_cap.append(id)
        else:
            jobs.append(job)
            cost += _cost(job, queues[job.queue], asked.action)
    return {
        "action": asked.action,
        "jobs": jobs,
        "in_runs": await runs_reviewing(request, jobs) if asked.action == "approve" else {},
        "left_out": left_out,
        "over_cap": over_cap,
        "cost": cost,
        "left": left,
        "most_reason_chars": MAX_REASON_CHARS,
    }


def _cost(job: Job, terms: Terms, action: Action) -> int:
    """What the decision counts against the cap of the browser's key."""
    if action == "approve":
        return job.reward
    if action == "dispute":
        return dispute_bond(job.reward, terms)
    return cancel_pay(job, terms) if job.state == "claimed" else 0


def _why_not(job: Job, terms: Terms, action: Action, grant: KeyGrant) -> str | None:
    """Why the market would refuse this, if the job shows it. It may still refuse a decision that comes too late."""
    if job.state not in _STATES[action]:
        return _STATE_WORDS[job.state]
    if job.state != "disputed":
        if job.creator != grant.account:
            return "is not yours"
        return f"is part of task #{job.task}" if action == "cancel" and job.task else None
    if grant.account not in terms.arbiters:
        return "is in a queue that you do not arbitrate"
    if any(vote.arbiter == grant.account for vote in job.votes):
        return "has your vote already"
    return None if "rule" in grant.can else "needs the right to rule, which this browser lacks"
