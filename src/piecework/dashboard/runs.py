"""Runs, which are calls of `map` as their creators' clients report them."""

from typing import Any, Final

from piecework.dashboard.page_request import Context, PageRequest, checked
from piecework.protocol.errors import Refused
from piecework.protocol.queries import ExplainWait, ListJobs, ListRuns, ListTasks
from piecework.protocol.records import Job
from piecework.protocol.replies import Records, Run, Waiting

_LATEST: Final = 10


async def runs(request: PageRequest) -> Context:
    query = checked(ListRuns, request.given("creator"))
    return {"runs": (await request.read(query)).runs, "creator": query.creator, "changes_unlogged": True}


async def run(request: PageRequest) -> Context:
    query = checked(ListRuns, request.given("creator", "id"))
    found = (await request.read(query)).runs if query.creator and query.id else []
    if not found:
        raise Refused("not_found", "there is no such run. The market keeps the latest 100 of each account.")
    (run,) = found
    return {
        "run": run,
        "latest": await _work_of(run, request),
        "failed": await _work_of(run, request, "failed" if run.tasks else "expired") if run.failed else Records(),
        "wait": await _wait_of(run, request),
        "changes_unlogged": True,
    }


async def run_that_failed(request: PageRequest, job: Job) -> Run | None:
    """The run that still has the reason for a failure, after closing the job has deleted its error."""
    runs = (await request.read(ListRuns(job.creator, job.queue))).runs if job.creator == request.me else []
    alike = (run for run in runs if run.failures and run.kind == job.kind and not run.tasks)
    return next((run for run in alike if run.first_id <= job.id <= run.last_id), None)


async def runs_reviewing(request: PageRequest, jobs: list[Job]) -> dict[int, Run]:
    """The run under way to which each of the visitor's `jobs` seems to belong. A run reviews its own results."""
    live = [run for run in (await request.read(ListRuns(request.me))).runs if run.state == "running" and not run.silent]
    return {
        job.id: run
        for run in live
        for job in jobs
        if (job.queue, job.kind, bool(job.task)) == (run.queue, run.kind, run.tasks)
        and 0 < run.first_id <= (job.task or job.id)
    }


async def _work_of(run: Run, request: PageRequest, *states: Any) -> Records:
    """A job does not say which run posted it, so this is the creator's work of that kind between the run's ids."""
    if not run.last_id:
        return Records()
    query = (ListTasks if run.tasks else ListJobs)(
        creator=run.creator,
        queue=run.queue,
        kind=run.kind,
        states=states,
        before=min(run.last_id + 1, 2**63 - 1),
        limit=_LATEST,
        closed=True,
    )
    page = await request.read(query)
    page.jobs = [job for job in page.jobs if job.id >= run.first_id]
    page.tasks = [task for task in page.tasks if task.id >= run.first_id]
    return page


async def _wait_of(run: Run, request: PageRequest) -> Waiting | None:
    if run.state != "running":
        return None
    waiting = await _work_of(run, request, "accepting_bids" if run.tasks else "open")
    asked = [ExplainWait(job=job.id) for job in waiting.jobs] + [ExplainWait(task=task.id) for task in waiting.tasks]
    return await stuck(request, asked[0]) if asked else None


async def stuck(request: PageRequest, asked: ExplainWait) -> Waiting | None:
    """Why the work waits, if it will go on waiting until somebody acts."""
    try:
        wait = await request.read(asked)
    except Refused:
        # It was closed meanwhile.
        return None
    return wait if wait.reason in ("paused", "no_worker", "no_machine", "low_reward", "kept_from") else None
