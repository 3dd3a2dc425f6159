"""`piecework job …`: the table of its commands, and those that only read."""

from typing import TYPE_CHECKING, Annotated

from cyclopts import App, Parameter

from piecework.cli import job_actions
from piecework.cli.bulk import Ids
from piecework.cli.common import DEFAULT_CLIENT, Client, Duration, Json
from piecework.cli.names import Names, address_of
from piecework.cli.options import Id, Who
from piecework.cli.output import Table, print_fields, print_json
from piecework.cli.values import write_value
from piecework.cli.views import (
    NO_FILTERS,
    Filters,
    print_listing,
    print_timeline,
    read_parts,
    record_json,
    show_deadline,
    show_time,
    time_left,
    timeline_json,
    timeline_of,
)
from piecework.protocol.queries import ListJobs
from piecework.protocol.records import Job, JobState
from piecework.protocol.replies import Reply
from piecework.protocol.units import Token, show_duration

if TYPE_CHECKING:
    from piecework.client.blocking import Market

app = App(name="job", help="List, show, review and settle jobs. `piecework post` creates one.")

_DEADLINES = {"claimed": "deadline", "submitted": "review ends", "disputed": "ruling due"}


@app.command(name="list")
def list_jobs(
    *,
    state: Annotated[tuple[JobState, ...], Parameter(metavar="STATE")] = (),
    worker: Who | None = None,
    filters: Filters = NO_FILTERS,
    json: Json = False,
    client: Client = DEFAULT_CLIENT,
) -> None:
    """List jobs, newest first.

    Parameters
    ----------
    state
        Only in this state. Give it again for several.
    worker
        Only those that this address or local key holds or has done.
    """
    with client.connect() as market:
        names, text = Names(), market.token.to_text

        def row(job: Job, reply: Reply) -> tuple[object, ...]:
            parties = names.brief(job.creator), names.brief(job.worker)
            place = job.queue, job.task or None
            return job.id, job.state, job.kind, text(job.reward), *parties, *place, time_left(job, reply)

        query = ListJobs(states=state, worker=address_of(worker) if worker else None, **filters.fields(market.address))
        columns = ("id", "state", "kind", "reward", "creator", "worker", "queue", "task", "due")
        print_listing(market, query, filters, None if json else Table(columns, ("id", "reward", "task")), row)


@app.command
def show(ids: Ids, /, *, json: Json = False, client: Client = DEFAULT_CLIENT) -> None:
    """Show jobs with their timelines, and their payloads, results, errors and reasons as far as this key may see."""
    with client.connect() as market:
        for number, id in enumerate(ids):
            if number and not json:
                print(f"\n{'-' * 60}\n")
            _show(market, id, json=json)


def _show(market: "Market", id: int, *, json: bool) -> None:
    page, token = market.read(ListJobs(ids=(id,))), market.token
    job = next(iter(page.jobs), None)
    parts = read_parts(market, job, "payload", "result", "error", "reason") if job else []
    timeline = timeline_of(market, "job", id)
    if json:
        fields = record_json(job, page, token) if job else {"id": id, "state": "gone"}
        for part in parts:
            fields |= part.json()
        print_json(fields | {"timeline": timeline_json(timeline, token)})
        return
    names = Names()
    print_fields(_fields(job, page, token, names) if job else {"job": id, "state": "gone"})
    for part in parts:
        part.print()
    print_timeline(timeline, token, names)


def _fields(job: Job, reply: Reply, token: Token, names: Names) -> dict[str, object]:
    votes = (f"{names.brief(vote.arbiter)} for the {'worker' if vote.worker_wins else 'creator'}" for vote in job.votes)
    return {
        "job": job.id,
        "state": job.state,
        _DEADLINES.get(job.state, "due"): show_deadline(job, reply),
        "kind": job.kind,
        "queue": job.queue,
        "task": job.task or None,
        "reward": token.show(job.reward),
        "creator": names.full(job.creator),
        "worker": names.full(job.worker),
        "slash": token.show(job.slash) if job.worker else None,
        "bond": token.show(job.bond) if job.bond else None,
        "votes": ", ".join(votes) or None,
        "attempt": f"{job.attempt} of {job.max_retries + 1}",
        "timeout": show_duration(job.timeout_ms),
        "priority": job.priority or None,
        "not before": show_time(job.not_before) if job.not_before > reply.now_ms else None,
    }


@app.command
def payload(id: Id, /, *, client: Client = DEFAULT_CLIENT) -> None:
    """Print a job's whole payload.

    Parameters
    ----------
    id
        The job.
    """
    with client.connect() as market:
        write_value(market.job(id).payload, f"piecework job payload {id}")


@app.command
def result(id: Id, /, *, timeout: Duration | None = None, client: Client = DEFAULT_CLIENT) -> None:
    """Wait for a job's result and print it. This approves nothing.

    Parameters
    ----------
    id
        The job.
    timeout
        Stop waiting after this long. The job goes on.
    """
    with client.connect() as market:
        write_value(market.job(id).result(timeout), f"piecework job result {id}")


for action in job_actions.ACTIONS:
    app.command(action)
