"""`piecework job …`."""

from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import App, Parameter

from piecework.cli.bulk import BY_ID, BY_THE_SERVER, Bulk, Ids, add_command
from piecework.cli.common import DEFAULT_CLIENT, Client, Duration, Json
from piecework.cli.news import progress_text
from piecework.cli.options import Amount, JobId, Name, Text, Who
from piecework.cli.output import Table, print_json, safe, say
from piecework.cli.values import FileName, SaveTo, read_value, write_value
from piecework.cli.views import (
    NO_FILTERS,
    OF_STATE,
    Details,
    Filters,
    print_listing,
    show_deadline,
    show_pairs,
    show_time,
    time_left,
)
from piecework.client.names import Names
from piecework.client.news import Progress
from piecework.protocol.attachments import pack, pack_reason
from piecework.protocol.errors import UsageError
from piecework.protocol.queries import ExplainWait, ListJobs, ListQueues
from piecework.protocol.records import Job, JobState
from piecework.protocol.replies import Reply
from piecework.protocol.units import Token, show_duration, to_ms
from piecework.protocol.wording import ending

if TYPE_CHECKING:
    from piecework.client.blocking import Market

app = App(name="job", help="List, show, review and settle jobs. `piecework post` creates one.")

Attempt = Annotated[int, Parameter(help="Refuse if the job has been claimed anew since this attempt.")]

_DEADLINES = {"claimed": "deadline", "submitted": "review ends", "disputed": "ruling due"}


@app.command(name="list")
def list_jobs(
    *,
    state: Annotated[tuple[JobState, ...], OF_STATE] = (),
    worker: Who | None = None,
    filters: Filters = NO_FILTERS,
    json: Json = False,
    client: Client = DEFAULT_CLIENT,
) -> None:
    """List jobs, newest first.

    Args:
        worker: Only those that this member holds or has done.
    """
    with client.connect() as market:
        names, text = market.names, market.token.to_text

        def row(job: Job, reply: Reply) -> tuple[object, ...]:
            parties = names.brief(job.creator), job.worker and names.brief(job.worker)
            place = job.queue, job.task or None
            return job.id, job.state, job.kind, text(job.reward), *parties, *place, time_left(job, reply)

        query = ListJobs(states=state, worker=worker and market.address_of(worker), **filters.fields(market))
        columns = ("id", "state", "kind", "reward", "creator", "worker", "queue", "task", "due")
        print_listing(market, query, filters, None if json else Table(columns, ("id", "reward", "task")), row)


@app.command
def show(ids: Ids, /, *, json: Json = False, client: Client = DEFAULT_CLIENT) -> None:
    """Show jobs with their timelines, and their payloads, results, errors and reasons as far as this key may see."""
    with client.connect() as market:
        for number, id in enumerate(ids):
            details = Details(market, "job", id, "payload", "result", "error", "reason")
            progress, why = _latest(market, details.record)
            if json:
                details.print_json(progress=progress and progress._asdict(), waiting=why)
                continue
            if number:
                print(f"\n{'-' * 60}\n")
            details.print_record(
                _fields, ended=_ending(market, details.record), progress=progress_text(progress), waiting=why
            )
            details.print_timeline()


def _latest(market: "Market", job: Job | None) -> tuple[Progress | None, str | None]:
    """A running job's progress, and why an open one has not started."""
    if job is not None and job.state == "claimed":
        return market.job(job.id).progress, None
    return None, market.read(ExplainWait(job=job.id)).message if job is not None and job.state == "open" else None


def _ending(market: "Market", job: Job | None) -> str | None:
    """How it ended, where its state alone does not say."""
    if job is None or job.state not in ("expired", "cancelled"):
        return None
    how = ending(job, market.read(ListQueues(job.queue)).queues[0].terms)
    return None if how == job.state else f"{how}: job {job.failed_after}" if job.failed_after else how


def _fields(job: Job, reply: Reply, token: Token, names: Names) -> dict[str, object]:
    votes = (f"{names.brief(vote.arbiter)} for the {'worker' if vote.worker_wins else 'creator'}" for vote in job.votes)
    return {
        "state": job.state,
        _DEADLINES.get(job.state, "due"): show_deadline(job, reply),
        "kind": job.kind,
        "queue": job.queue,
        "task": job.task or None,
        "schedule": job.schedule,
        "after": ", ".join(map(str, job.after)) or None,
        "reward": token.show(job.reward),
        "creator": names.full(job.creator),
        "posted by": job.posted_by and f"the key {names.full(job.posted_by)}",
        "worker": job.worker and names.full(job.worker),
        "only for": ", ".join(map(names.brief, job.workers or ())) or None,
        "not for": ", ".join(map(names.brief, job.exclude)) or None,
        "slash": token.show(job.slash) if job.worker else None,
        "bond": token.show(job.bond) if job.bond else None,
        "votes": ", ".join(votes) or None,
        "attempt": f"{job.attempt} of {job.max_retries + 1}",
        "timeout": show_duration(job.timeout_ms),
        "heartbeat": show_duration(job.heartbeat_ms) if job.heartbeat_ms else None,
        "needs": show_pairs(job.needs),
        "priority": job.priority or None,
        "not before": show_time(job.not_before) if job.not_before > reply.now_ms else None,
    }


@app.command
def payload(id: JobId, /, *, output: SaveTo = None, client: Client = DEFAULT_CLIENT) -> None:
    """Print a job's whole payload."""
    with client.connect() as market:
        write_value(market.job(id).payload, f"piecework job payload {id}", output)


@app.command
def result(
    id: JobId, /, *, timeout: Duration | None = None, output: SaveTo = None, client: Client = DEFAULT_CLIENT
) -> None:
    """Wait for a job's result and print it. This approves nothing.

    Args:
        timeout: Stop waiting after this long. The job goes on.
    """
    with client.connect() as market:
        write_value(market.job(id).result(timeout), f"piecework job result {id}", output)


@app.command
async def logs(
    id: JobId,
    /,
    *,
    follow: Annotated[bool, Parameter(name=["--follow", "-f"])] = False,
    client: Client = DEFAULT_CLIENT,
) -> None:
    """Print the lines that a job's handler has logged. The market keeps the latest ones, for a while.

    Args:
        follow: Go on printing until the job has an answer.
    """
    async with client.connect_async() as market:
        line = None
        async for line in (await market.job(id)).logs(follow=follow):
            print(safe(line, lines=True), flush=True)
    if line is None:
        say(f"The market has no log lines of job {id}.")


def _reason(reason: str | None) -> bytes | None:
    return None if reason is None else pack_reason(reason)


# The creator

add_command(app, "approve", "approve_result", "approved", "Accept results, which pays their workers.")


@app.command
async def dispute(ids: Ids | None = None, /, *, reason: Text | None = None, bulk: Bulk = BY_ID) -> int:
    """Send results to the queue's arbiters, who then see the payload and the result.

    Args:
        reason: What is wrong, for the arbiters and the worker.
    """
    return await bulk.send("dispute_result", "disputed", ids, _reason(reason))


@app.command
async def cancel(ids: Ids | None = None, /, *, running: bool = False, bulk: Bulk = BY_ID) -> int:
    """Take back the rewards of jobs that no worker holds.

    Args:
        running: Also stop those that are running. Their workers are paid the share that the queue's terms state.
    """
    return await bulk.send("cancel_job", "cancelled", ids, running=running)


@app.command
async def extend(ids: Ids | None = None, /, *, by: Duration, bulk: Bulk = BY_ID) -> int:
    """Give the workers of claimed jobs more time.

    Args:
        by: How much to add to each deadline.
    """
    return await bulk.send("extend_deadline", "extended", ids, by_ms=to_ms(by))


_CLOSE = "Take back the rent of finished jobs. Their payloads and results are deleted."
add_command(app, "close", "close_job", "closed", _CLOSE)

# An arbiter


@app.command
async def resolve(ids: Ids | None = None, /, *, winner: Literal["worker", "creator"], bulk: Bulk = BY_ID) -> int:
    """For an arbiter: vote on disputes. A vote is final.

    Args:
        winner: Who is right. A winning worker is paid; a winning creator gets the reward back, and the worker's slash.
    """
    return await bulk.send("resolve_dispute", f"voted on, for the {winner}", ids, worker_wins=winner == "worker")


# A worker, by hand


@app.command
async def claim(
    ids: Ids | None = None,
    /,
    *,
    queue: Name | None = None,
    kind: tuple[Name, ...] = (),
    min_reward: Amount | None = None,
    limit: int | None = None,
    json: Json = False,
    client: Client = DEFAULT_CLIENT,
) -> int:
    """Take jobs to do by hand. Without ids, it takes the best that fit and prints their ids.

    A job that is neither submitted nor failed by its deadline costs part of the stake.

    Args:
        queue: Where to look. Default: the queue `default`.
        kind: Only this kind. Give it again for several.
        min_reward: Only jobs that pay at least this.
        limit: The most to take. Default: one.
    """
    if ids and (queue or kind or min_reward or limit is not None):
        raise UsageError("give either ids, or --queue, --kind, --min-reward and --limit to choose by.")
    if ids:
        return await Bulk(json=json, client=client).send("claim_job", "claimed", ids)
    async with client.connect_async() as market:
        fit = {"kinds": kind or None, "min_reward": market.token.to_units(min_reward or 0)}
        outcome = await market.send("claim_job", queue=queue or "default", limit=1 if limit is None else limit, **fit)
    if json:
        print_json([{"job": id, "code": None, "message": None} for id in outcome["jobs"]])
    elif outcome["jobs"]:
        print(*outcome["jobs"], sep="\n")
    if not outcome["jobs"]:
        say("No open job fits.")
    return 0 if outcome["jobs"] else 1


@app.command
async def submit(
    id: JobId,
    result: str | None = None,
    /,
    *,
    file: FileName | None = None,
    result_json: bool = False,
    attempt: Attempt | None = None,
    json: Json = False,
    client: Client = DEFAULT_CLIENT,
) -> int:
    """Deliver the result of a job that your account holds.

    Args:
        result: The result, as text.
        file: Send this file as the result. `-` reads stdin.
        result_json: Read the result, or the file, as JSON.
    """
    if result is None and file is None:
        raise UsageError("give the result, as an argument or with --file.")
    attachment = pack(read_value(result, file, is_json=result_json))
    return await Bulk(json=json, client=client).send("submit_result", "submitted", [id], attachment, attempt=attempt)


@app.command
async def fail(
    ids: Ids | None = None, /, *, reason: Text | None = None, attempt: Attempt | None = None, bulk: Bulk = BY_ID
) -> int:
    """Give back jobs that your account holds, before their deadlines.

    Args:
        reason: Why, for the creator.
    """
    return await bulk.send("fail_job", "given back", ids, _reason(reason), attempt=attempt)


# Anyone

_RECLAIM = f"Slash workers that missed their deadlines, for a share of the slash. {BY_THE_SERVER}"
_EXPIRE = f"Split the rewards of disputes that were not ruled on in time. {BY_THE_SERVER}"
add_command(app, "reclaim", "reclaim_expired", "reclaimed", _RECLAIM)
add_command(app, "expire-dispute", "expire_dispute", "split", _EXPIRE)
