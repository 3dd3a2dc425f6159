"""What waits for the visitor's decision: results to approve or dispute, and disputes to rule on."""

from typing import Final

from piecework.dashboard.evidence import gather, inputs_of
from piecework.dashboard.page_request import Context, PageRequest, checked
from piecework.dashboard.runs import runs_reviewing
from piecework.protocol.errors import Refused
from piecework.protocol.limits import MAX_INSTRUCTIONS, MAX_PAGE
from piecework.protocol.queries import GetBalance, ListJobs, ListQueues
from piecework.protocol.records import Job

MOST_COUNTED: Final = 100
_PAGE: Final = 25
_MOST_INPUTS: Final = 3


async def disputes_to_rule(request: PageRequest, me: str, before: int | None, limit: int) -> list[Job]:
    """The newest disputes in the visitor's queues on which it has not voted."""
    found: list[Job] = []
    for queue in (await request.read(ListQueues())).queues:
        if me not in queue.terms.arbiters or not queue.jobs["disputed"]:
            continue
        cursor, unvoted, size = before, list[Job](), limit
        while len(unvoted) < limit:
            page = await request.read(ListJobs(queue=queue.name, states=("disputed",), before=cursor, limit=size))
            unvoted += [job for job in page.jobs if all(vote.arbiter != me for vote in job.votes)]
            if (cursor := page.next) is None:
                break
            size = MAX_PAGE
        found += unvoted
    return sorted(found, key=lambda job: -job.id)[:limit]


async def waiting_for(request: PageRequest, me: str) -> dict[str, int]:
    """How many results and disputes wait for the visitor. Disputes are counted up to `MOST_COUNTED`."""
    balance = await request.read(GetBalance(me))
    unruled = await disputes_to_rule(request, me, None, MOST_COUNTED) if balance.disputes_to_rule else []
    return {"results": balance.account.unreviewed, "disputes": len(unruled)}


async def _all_results(request: PageRequest, me: str) -> list[int]:
    """As many as one transaction can approve, without those that a task has yet to compare or a run to check."""
    page = await request.read(ListJobs(creator=me, states=("submitted",), limit=MAX_INSTRUCTIONS))
    in_runs = await runs_reviewing(request, page.jobs)
    return [job.id for job in page.jobs if not job.task and job.id not in in_runs]


async def review(request: PageRequest) -> Context:
    if (me := request.me) is None:
        raise Refused("unauthenticated", "reviewing needs a key.")
    before = checked(ListJobs, request.given("before")).before
    balance = await request.read(GetBalance(me))
    queues = {queue.name: queue for queue in (await request.read(ListQueues())).queues}
    is_arbiter = any(me in queue.terms.arbiters for queue in queues.values())
    usual = "disputes" if is_arbiter and (balance.disputes_to_rule or not balance.account.unreviewed) else "results"
    ruling = request.params.get("of", usual) == "disputes"
    if ruling:
        jobs = await disputes_to_rule(request, me, before, _PAGE + 1)
    else:
        jobs = (await request.read(ListJobs(creator=me, states=("submitted",), before=before, limit=_PAGE + 1))).jobs
    ids = tuple(job.id for job in jobs[:_PAGE])
    is_paged = before is not None or len(jobs) > _PAGE
    return {
        "ruling": ruling,
        "is_arbiter": is_arbiter,
        "all_results": await _all_results(request, me) if is_paged and request.grant and not ruling else [],
        "in_runs": {} if ruling else await runs_reviewing(request, jobs),
        "balance": balance,
        "queues": queues,
        "cases": await gather(request, ids),
        "input_items": await inputs_of(request, jobs[:_PAGE], _MOST_INPUTS),
        "next": ids[-1] if len(jobs) > _PAGE else None,
    }
