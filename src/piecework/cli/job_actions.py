"""The commands of `piecework job` that send instructions."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from piecework.cli.bulk import BY_ID, Batch, Ids, Selection
from piecework.cli.common import DEFAULT_CLIENT, Client, Duration, Json
from piecework.cli.options import Amount, Id, Name, Text
from piecework.cli.output import UsageError, print_json, say
from piecework.cli.values import File, read_value
from piecework.protocol import instructions as do
from piecework.protocol.attachments import digest, pack, pack_reason
from piecework.protocol.errors import Refused
from piecework.protocol.queries import ListJobs, ListQueues
from piecework.protocol.records import TERMINAL, Job, JobState
from piecework.protocol.transactions import build
from piecework.protocol.units import to_ms

Attempt = Annotated[int, Parameter(help="Refuse if the job has been claimed anew since this attempt.")]


def _checked(op: str, **fields: Any) -> Callable[[int], do.Instruction]:
    return lambda id: build(op, {"job": id, **fields})


def _reason(reason: str | None) -> tuple[bytes | None, str | None]:
    attachment = None if reason is None else pack_reason(reason)
    return attachment, digest(attachment).hex() if attachment else None


async def _as_creator(batch: Batch, ids: list[int] | None, selection: Selection, *states: JobState) -> int:
    """--all passes over a task's jobs, whose results have to be compared before any is paid."""
    in_tasks = 0

    def stands_alone(job: Job) -> bool:
        nonlocal in_tasks
        in_tasks += bool(job.task)
        return not job.task

    query = ListJobs(creator=batch.market.address, states=states)
    code = await batch.send_selected(ids, selection, query, stands_alone)
    if in_tasks:
        say(f"Passed over {in_tasks:,} that belong to tasks. See: piecework task list --mine")
    return code


# The creator


async def approve(
    ids: Ids | None = None, /, *, selection: Selection = BY_ID, json: Json = False, client: Client = DEFAULT_CLIENT
) -> int:
    """Accept results, which pays their workers."""
    async with client.connect_async() as market:
        return await _as_creator(Batch(market, "job", "approved", do.ApproveResult, json), ids, selection, "submitted")


async def dispute(
    ids: Ids | None = None,
    /,
    *,
    reason: Text | None = None,
    selection: Selection = BY_ID,
    json: Json = False,
    client: Client = DEFAULT_CLIENT,
) -> int:
    """Send results to the queue's arbiters, who then see the payload and the result.

    Parameters
    ----------
    reason
        What is wrong, for the arbiters and the worker.
    """
    attachment, hash = _reason(reason)
    async with client.connect_async() as market:
        batch = Batch(market, "job", "disputed", _checked("dispute_result", reason_hash=hash), json, attachment)
        return await _as_creator(batch, ids, selection, "submitted")


async def cancel(
    ids: Ids | None = None, /, *, selection: Selection = BY_ID, json: Json = False, client: Client = DEFAULT_CLIENT
) -> int:
    """Take back the rewards of jobs that no worker holds."""
    async with client.connect_async() as market:
        return await _as_creator(Batch(market, "job", "cancelled", do.CancelJob, json), ids, selection, "open")


async def extend(
    ids: Ids | None = None,
    /,
    *,
    by: Duration,
    selection: Selection = BY_ID,
    json: Json = False,
    client: Client = DEFAULT_CLIENT,
) -> int:
    """Give the workers of claimed jobs more time.

    Parameters
    ----------
    by
        How much to add to each deadline.
    """
    async with client.connect_async() as market:
        batch = Batch(market, "job", "extended", _checked("extend_deadline", by_ms=to_ms(by)), json)
        return await batch.send_selected(ids, selection, ListJobs(creator=market.address, states=("claimed",)))


async def close(
    ids: Ids | None = None, /, *, selection: Selection = BY_ID, json: Json = False, client: Client = DEFAULT_CLIENT
) -> int:
    """Take back the rent of finished jobs. Their payloads and results are deleted."""
    async with client.connect_async() as market:
        return await _as_creator(Batch(market, "job", "closed", do.CloseJob, json), ids, selection, *TERMINAL)


# An arbiter


async def resolve(
    ids: Ids | None = None,
    /,
    *,
    winner: Literal["worker", "creator"],
    selection: Selection = BY_ID,
    json: Json = False,
    client: Client = DEFAULT_CLIENT,
) -> int:
    """For an arbiter: vote on disputes. A vote is final.

    Parameters
    ----------
    winner
        Who is right. A winning worker is paid; a winning creator gets the reward back, and the worker's slash.
    """
    async with client.connect_async() as market:
        me = market.address
        queues = {queue.name for queue in (await market.read(ListQueues())).queues if me in queue.terms.arbiters}
        if not queues:
            raise Refused("not_allowed", "this key is no queue's arbiter. Name one that is, as in: --key operator")

        def awaits_vote(job: Job) -> bool:
            return job.queue in queues and all(vote.arbiter != me for vote in job.votes)

        vote = partial(do.ResolveDispute, worker_wins=winner == "worker")
        batch = Batch(market, "job", f"voted on, for the {winner}", vote, json)
        return await batch.send_selected(ids, selection, ListJobs(states=("disputed",)), awaits_vote)


# A worker, by hand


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

    Parameters
    ----------
    queue
        Where to look. Default: the queue `default`.
    kind
        Only this kind. Give it again for several.
    min_reward
        Only jobs that pay at least this.
    limit
        The most to take. Default: one.
    """
    if ids and (queue or kind or min_reward or limit is not None):
        raise UsageError("give either ids, or --queue, --kind, --min-reward and --limit to choose by.")
    async with client.connect_async() as market:
        if ids:
            return await Batch(market, "job", "claimed", do.ClaimJob, json).send(ids)
        fit = {"kinds": kind or None, "min_reward": market.token.to_units(min_reward or 0)}
        outcome = await market.send("claim_job", queue=queue or "default", limit=1 if limit is None else limit, **fit)
    if json:
        print_json([{"job": id, "code": None, "message": None} for id in outcome["jobs"]])
    elif outcome["jobs"]:
        print(*outcome["jobs"], sep="\n")
    if not outcome["jobs"]:
        say("No open job fits.")
    return 0 if outcome["jobs"] else 1


async def submit(
    id: Id,
    result: str | None = None,
    /,
    *,
    file: File | None = None,
    result_json: bool = False,
    attempt: Attempt | None = None,
    json: Json = False,
    client: Client = DEFAULT_CLIENT,
) -> int:
    """Deliver the result of a job that this key holds.

    Parameters
    ----------
    id
        The job.
    result
        The result, as text.
    file
        Send this file's bytes as the result. `-` reads stdin.
    result_json
        Read the result, or the file, as JSON.
    """
    if result is None and file is None:
        raise UsageError("give the result, as an argument or with --file.")
    attachment = pack(read_value(result, file, is_json=result_json))
    async with client.connect_async() as market:
        delivery = _checked("submit_result", hash=digest(attachment).hex(), attempt=attempt)
        return await Batch(market, "job", "submitted", delivery, json, attachment).send([id])


async def fail(
    ids: Ids | None = None,
    /,
    *,
    reason: Text | None = None,
    attempt: Attempt | None = None,
    selection: Selection = BY_ID,
    json: Json = False,
    client: Client = DEFAULT_CLIENT,
) -> int:
    """Give back jobs that this key holds, before their deadlines.

    Parameters
    ----------
    reason
        Why, for the creator.
    """
    attachment, hash = _reason(reason)
    async with client.connect_async() as market:
        giving = _checked("fail_job", reason_hash=hash, attempt=attempt)
        batch = Batch(market, "job", "given back", giving, json, attachment)
        return await batch.send_selected(ids, selection, ListJobs(worker=market.address, states=("claimed",)))


# Anyone


async def reclaim(ids: Ids, /, *, json: Json = False, client: Client = DEFAULT_CLIENT) -> int:
    """Slash workers that missed their deadlines, for a share of the slash. The server does this by itself."""
    async with client.connect_async() as market:
        return await Batch(market, "job", "reclaimed", do.ReclaimExpired, json).send(ids)


async def expire_dispute(ids: Ids, /, *, json: Json = False, client: Client = DEFAULT_CLIENT) -> int:
    """Split the rewards of disputes that were not ruled on in time. The server does this by itself."""
    async with client.connect_async() as market:
        return await Batch(market, "job", "split", do.ExpireDispute, json).send(ids)


ACTIONS = (approve, dispute, cancel, extend, close, resolve, claim, submit, fail, reclaim, expire_dispute)
