"""Tools that post jobs and review their results."""

import asyncio
import hmac
from collections import Counter
from typing import Annotated, Any, Final, Literal

import msgspec
from msgspec import Meta

from piecework.client.copies import pack_aside
from piecework.client.options import DEFAULT_QUEUE, JobOptions
from piecework.mcp.call import Call, failure, for_each_job
from piecework.mcp.tool import (
    MOST_JOBS,
    Answer,
    Arguments,
    Declined,
    JobIds,
    Money,
    Reason,
    Tool,
    WithFiles,
    Word,
)
from piecework.protocol.attachments import SALT_BYTES, digest, pack_reason
from piecework.protocol.costs import dispute_bond
from piecework.protocol.errors import PieceworkError
from piecework.protocol.instructions import ApproveResult, CancelJob, DisputeResult, Instruction
from piecework.protocol.limits import MAX_DURATION_MS, MAX_NAMED
from piecework.protocol.queries import ListJobs

_STATE_AFTER: Final = {
    "approve": "completed",
    "dispute": "disputed",
    "cancel": "cancelled",
    "cancel_running": "cancelled",
}


class Hiring(Arguments):
    kind: Word
    payloads: Annotated[list[Any], Meta(min_length=1, max_length=MOST_JOBS, description="One for each job.")]
    reward: Money
    queue: Word = DEFAULT_QUEUE
    timeout_s: Annotated[int, Meta(ge=1, le=MAX_DURATION_MS // 1000, description="A worker's time for a job.")] = 300
    workers: Annotated[tuple[Word, ...], Meta(max_length=MAX_NAMED, description="Only these members may do it.")] = ()
    needs: Annotated[dict[str, str | int | float], Meta(description="What the machine has to offer.")] | None = None
    label: Annotated[str, Meta(max_length=200, description="Change it to buy the same work again.")] = ""
    with_files: WithFiles = False


async def hire(call: Call, asked: Hiring) -> Answer:
    """Post a job for each payload, and escrow `reward` and a small rent for each. Whoever takes a job sees its
    payload, so send no secrets. The same call again returns the same jobs and pays nothing, so it is safe to retry.
    Then `wait` for the results, and `review` them."""
    market = call.market
    reward, terms = market.token.to_units(asked.reward), await market.session.terms(asked.queue)
    payloads = [call.to_send(payload, asked.with_files) for payload in asked.payloads]
    options = JobOptions(queue=asked.queue, timeout=asked.timeout_s, needs=asked.needs or {})
    if asked.workers:
        options["workers"] = asked.workers
    keys, began_ms = await _idempotency_keys(call, asked, reward, payloads), market.session.connection.now_ms()
    earlier = await market.read(ListJobs(keys=tuple(keys), queue=asked.queue, creator=call.identity.account))
    by_key = {job.idempotency_key: job for job in earlier.jobs}

    async def post(payload: Any, key: str) -> Answer:
        if job := by_key.get(key):
            return {"job": job.id, "state": job.state, "hired_s_ago": max(0, began_ms - job.created_ms) // 1000}
        try:
            posted = await market.post(asked.kind, payload, reward=asked.reward, idempotency_key=key, **options)
        except PieceworkError as error:
            return failure(error)
        return {"job": posted.id, "state": posted.state}

    answer = for_each_job(await asyncio.gather(*map(post, payloads, keys)))
    if by_key:
        answer["note"] = "Jobs with hired_s_ago are from an earlier call. To buy them again, change the label."
    can_spend, bond = await call.read_spendable(), dispute_bond(reward, terms)
    if can_spend < bond and "error" not in answer:
        answer["warning"] = f"A dispute takes a bond of {call.show(bond)}, which is more than this key has left."
    return answer | {"rent_each": call.show(terms.job_rent), "can_spend": call.show(can_spend)}


async def _idempotency_keys(call: Call, asked: Hiring, reward: int, payloads: list[Any]) -> list[str]:
    """They follow from what is asked for, so a retry finds its jobs even after this server has restarted."""
    # The keys are in the market's log, where a plain hash would let others test guesses at a payload.
    secret = call.market.session.connection.key.derive(f"mcp {call.market.genesis.id}")
    order = (asked.kind, reward, asked.timeout_s, sorted(asked.workers), asked.needs or {}, asked.label)
    keys, seen = [], Counter[bytes]()
    for payload in payloads:
        attachment, _ = await pack_aside(payload, bytes(SALT_BYTES), sort_keys=True)
        seen[content := digest(attachment)] += 1
        described = msgspec.json.encode((order, content, seen[content]), order="sorted")
        keys.append(f"mcp-{hmac.digest(secret, described, 'sha256').hex()[:32]}")
    return keys


class Reviewing(Arguments):
    jobs: JobIds
    action: Literal["approve", "dispute", "cancel", "cancel_running"]
    reason: Reason | None = None


async def review(call: Call, asked: Reviewing) -> Answer:
    """`approve` pays for results. `dispute` needs a `reason`, and puts up a bond that is lost if the arbiters side
    with the worker. `cancel` refunds jobs that nobody has taken. `cancel_running` also stops a worker, who keeps a
    share of the reward. A result that you do not dispute is paid for when its review ends."""
    if (asked.action == "dispute") != (asked.reason is not None):
        raise Declined("A dispute needs a reason for the arbiters, and no other action takes one.")
    reasons = [pack_reason(asked.reason)] if asked.reason else []

    def instruction(id: int) -> Instruction:
        if asked.action == "dispute":
            return DisputeResult(id, digest(reasons[0]))
        return ApproveResult(id) if asked.action == "approve" else CancelJob(id, asked.action == "cancel_running")

    ids, state = list(dict.fromkeys(asked.jobs)), _STATE_AFTER[asked.action]
    outcomes, _ = await call.market.session.outbox.send([instruction(id) for id in ids], reasons)
    # A job that is in that state already is no error, so that a call can be retried.
    there = {job.id for job in (await call.market.read(ListJobs(ids=tuple(ids)))).jobs if job.state == state}
    return for_each_job(
        {"job": id, "state": state}
        if outcome.code is None or (outcome.code == "wrong_state" and id in there)
        else {"job": id} | failure(outcome.refusal())
        for id, outcome in zip(ids, outcomes, strict=True)
    )


TOOLS: Final = (Tool(hire, ("post",)), Tool(review, ("post", "review")))
