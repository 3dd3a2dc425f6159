"""A task before and after its bidding."""

import sys

from piecework.protocol.delta import task_key
from piecework.protocol.errors import Refused
from piecework.protocol.instructions import (
    CloseTask,
    CompleteTask,
    CreateTask,
    MarkAsFailed,
    MarkAsSubmitted,
    ResetFailedBidsToCreated,
)
from piecework.protocol.records import CLOSABLE, LIVE, JobState, Task
from piecework.protocol.transactions import Outcome
from piecework.rules.guards import (
    checked_heartbeat,
    require_closer,
    require_creator,
    require_poster,
    require_timeout,
    require_unpaused,
    wrong_state,
)
from piecework.rules.jobs import approve, close
from piecework.rules.market import Market
from piecework.rules.matching import checked_addresses


def create_task(market: Market, signer: str, order: CreateTask) -> Outcome:
    queue = market.queue(order.queue)
    key = order.idempotency_key and task_key(queue.name, signer, order.idempotency_key)
    if key and (existing := market.keys.get(key)):
        return _repeat(market.tasks[existing], order)
    creator = require_poster(market, queue, signer)
    require_unpaused(queue)
    require_timeout(queue, order.timeout_ms)
    heartbeat_ms = checked_heartbeat(queue, order.heartbeat_ms)
    workers, exclude = order.workers and checked_addresses(order.workers), checked_addresses(order.exclude)
    market.require_funds(signer, queue.terms.job_rent, "a task's rent")

    market.totals.last_task = id = market.totals.last_task + 1
    market.tasks[id] = market.changed.tasks[id] = Task(
        id=id,
        queue=queue.name,
        kind=sys.intern(order.kind),
        creator=creator.address,
        price=order.price,
        seats=order.seats,
        min_results=order.min_results,
        timeout_ms=order.timeout_ms,
        bidding_ms=order.bidding_ms,
        created_ms=market.now_ms,
        payload_hash=order.payload_hash,
        idempotency_key=order.idempotency_key,
        counts={},
        workers=workers,
        exclude=exclude,
        heartbeat_ms=heartbeat_ms,
        needs=order.needs or None,
        posted_by=market.acting_key,
    )
    queue.tasks["created"] += 1
    market.escrow("task_created", queue, creator, queue.terms.job_rent, 0, id)
    if order.payload_hash is not None:
        market.attachments["task_payloads"][id] = order.payload_hash
    if key:
        market.set_key(key, id)
    return Outcome(task=id)


def _repeat(task: Task, order: CreateTask) -> Outcome:
    if (task.kind, task.payload_hash) == (order.kind, order.payload_hash):
        return Outcome(task=task.id, existing=True)
    return Outcome(
        task=task.id,
        code="key_conflict",
        message=f"task {task.id} has this key, with another kind or payload. Close it, or use another key.",
    )


def mark_as_submitted(market: Market, signer: str, order: MarkAsSubmitted) -> None:
    task = market.task(order.task)
    if task.state != "bidding_closed":
        raise wrong_state(task, "bidding_closed")
    _require_no_job(task, "claimed")
    _require_enough_results(task)

    market.move_task(market.queue(task.queue), task, "submitted", signer)


def mark_as_failed(market: Market, signer: str, order: MarkAsFailed) -> None:
    task = market.task(order.task)
    if task.state not in ("bidding_closed", "submitted"):
        raise wrong_state(task, "bidding_closed", "submitted")
    _require_no_job(task, "claimed")
    if task.standing >= task.min_results:
        raise Refused("wrong_state", f"task {task.id} has {task.standing} results, which is enough.")

    market.move_task(market.queue(task.queue), task, "failed", signer)


def complete_task(market: Market, signer: str, order: CompleteTask) -> None:
    task = market.task(order.task)
    if task.state != "submitted":
        raise wrong_state(task, "submitted")
    if task.count("submitted"):
        require_creator(market, task, signer)
    _require_no_job(task, "disputed")
    _require_enough_results(task)

    # A job that is not loaded has finished.
    approve(market, [job for job in map(market.jobs.get, task.jobs) if job is not None and job.state == "submitted"])
    market.move_task(market.queue(task.queue), task, "completed", signer)


def reset_failed_bids_to_created(market: Market, signer: str, order: ResetFailedBidsToCreated) -> None:
    task = market.task(order.task)
    require_creator(market, task, signer)
    if task.state not in ("failed", "cancelled"):
        raise wrong_state(task, "failed", "cancelled")

    market.move_task(market.queue(task.queue), task, "created", signer)


def close_task(market: Market, signer: str, order: CloseTask) -> None:
    task = market.task(order.task)
    require_closer(market, task, signer)
    if task.state not in CLOSABLE:
        raise wrong_state(task, *CLOSABLE)
    _require_no_job(task, *LIVE)

    queue = market.queue(task.queue)
    for id in task.jobs:
        close(market, queue, market.jobs[id])
    market.end_escrow("task_closed", queue, task, queue.terms.job_rent)
    market.close_task(queue, task)
    if task.payload_hash is not None:
        market.attachments["task_payloads"][task.id] = None
    if task.idempotency_key is not None:
        market.free_key(task_key(task.queue, task.creator, task.idempotency_key))


def _require_no_job(task: Task, *states: JobState) -> None:
    for state in states:
        if task.counts.get(state):
            raise Refused("wrong_state", f"task {task.id} still has {task.counts[state]} jobs that are {state}.")


def _require_enough_results(task: Task) -> None:
    if task.standing < task.min_results:
        raise Refused("wrong_state", f"task {task.id} has {task.standing} results and needs {task.min_results}.")
