"""Tools that follow jobs."""

import asyncio
from contextlib import suppress
from typing import Annotated, Final, Literal

from msgspec import Meta

from piecework.client.job import UNANSWERED
from piecework.client.news import read_progress
from piecework.mcp.call import Call, failure, for_each_job
from piecework.mcp.contents import no_such_job, preview
from piecework.mcp.tool import MOST_JOBS, Answer, Arguments, JobId, JobIds, Tool
from piecework.mcp.untrusted import BRIEF_CHARS, REPLY_CHARS, untrusted
from piecework.protocol.errors import Refused
from piecework.protocol.queries import ExplainWait, ListJobs
from piecework.protocol.records import Job, JobState
from piecework.protocol.wording import ending

# Many MCP clients give up on a call after a minute.
_LONGEST_WAIT_S: Final = 50
# Each result can have 8 MiB, and the link can be slow.
_DETAILS_S, _DETAILS_AT_ONCE = 8.0, 8
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 1.0


class Waiting(Arguments):
    jobs: JobIds
    seconds: Annotated[float, Meta(ge=0, le=_LONGEST_WAIT_S, description="0 only looks.")] = 30
    until: Literal["all", "any"] = "all"


async def wait(call: Call, asked: Waiting) -> Answer:
    """Wait until jobs have an answer or `seconds` have passed, and show each: its result, its progress, or why no
    worker has taken it. The jobs go on afterwards, so call it again for those that are `unanswered`."""
    ids, clock = tuple(dict.fromkeys(asked.jobs)), asyncio.get_running_loop().time
    began, pause_s = clock(), _FIRST_PAUSE_S
    while True:
        jobs = {job.id: job for job in (await call.market.read(ListJobs(ids=ids))).jobs}
        unanswered = [job.id for job in jobs.values() if job.state in UNANSWERED]
        answered, waited_s = len(ids) - len(unanswered), clock() - began
        if not unanswered or (answered and asked.until == "any") or waited_s >= asked.seconds:
            break
        await call.report_progress(waited_s, asked.seconds, f"{answered} of {len(ids)} jobs have an answer")
        await asyncio.sleep(min(pause_s, asked.seconds - waited_s))
        pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    turns = asyncio.Semaphore(_DETAILS_AT_ONCE)

    async def describe(id: int) -> Answer:
        if id not in jobs:
            return {"job": id} | failure(no_such_job(id))
        try:
            async with asyncio.timeout(_DETAILS_S), turns:
                details = await _details(call, jobs[id], REPLY_CHARS // len(ids))
        except TimeoutError:
            details = {"note": "There was no time to fetch more. Call read, or wait for fewer jobs."}
        return _summary(call, jobs[id]) | details

    return for_each_job(await asyncio.gather(*map(describe, ids))) | {"unanswered": unanswered}


def _summary(call: Call, job: Job) -> Answer:
    summary: Answer = {"job": job.id, "state": job.state, "reward": call.show(job.reward)}
    if job.state == "submitted":
        summary["paid_unless_disputed_in_s"] = call.seconds_until(job.due_ms)
    return summary


async def _details(call: Call, job: Job, room: int) -> Answer:
    details: Answer = {"worker": job.worker} if job.worker else {}
    brief = min(room // 2, BRIEF_CHARS)
    # The job may have been closed since it was read, and its progress is not for every key to see.
    with suppress(Refused):
        if job.state == "open":
            why = await call.market.read(ExplainWait(job.id))
            details |= {"waits_for": why.reason, "why": untrusted(why.message, brief)}
        elif job.state == "claimed" and (progress := await read_progress(call.market.session.connection, job.id)):
            details |= {"progress": progress.fraction, "progress_note": untrusted(progress.note, brief)}
    if job.state in ("expired", "cancelled"):
        details["ending"] = ending(job, await call.market.session.terms(job.queue))
    if job.result_hash:
        details["result"] = await preview(call, job.id, "result", room)
    elif job.error_hash:
        details["last_error"] = await preview(call, job.id, "error", brief)
    return details


class Listing(Arguments):
    states: tuple[JobState, ...] = ()
    before: Annotated[JobId, Meta(description="The `next_before` of the reply before.")] | None = None


async def list_jobs(call: Call, asked: Listing) -> Answer:
    """The jobs that this key's account has posted, newest first. Those that are `submitted` await review."""
    states = tuple(dict.fromkeys(asked.states))
    query = ListJobs(creator=call.identity.account, states=states, before=asked.before, limit=MOST_JOBS)
    page, key = await call.market.read(query), call.market.session.connection.key.address
    jobs = [
        _summary(call, job) | {"kind": untrusted(job.kind), "by_this_key": (job.posted_by or job.creator) == key}
        for job in page.jobs
    ]
    return {"jobs": jobs} | ({"next_before": page.next} if page.next else {})


TOOLS: Final = (Tool(wait), Tool(list_jobs))
