"""A claim, from taking a job to delivering it."""

from collections.abc import Iterable
from itertools import islice

from piecework.protocol.errors import Refused
from piecework.protocol.events import Event
from piecework.protocol.instructions import ClaimJob, FailJob, ReleaseJob, SubmitResult
from piecework.protocol.records import Job, Queue, Worker
from piecework.protocol.transactions import Outcome
from piecework.protocol.units import show_duration
from piecework.rules.bulk import InBulk
from piecework.rules.guards import (
    require_in_time,
    require_standalone,
    require_unpaused,
    wrong_state,
)
from piecework.rules.market import Market
from piecework.rules.matching import Claimant
from piecework.rules.settlement import (
    bind,
    count_undecided,
    deactivate,
    lots,
    start,
)
from piecework.rules.workers import registered_worker, require_access, require_room


def claim_job(market: Market, signer: str, order: ClaimJob) -> Outcome:
    if order.job is not None:
        return _claim_one(market, signer, market.job(order.job), order)
    assert order.queue is not None
    queue = market.queue(order.queue)
    worker = _ready_worker(market, queue, signer)

    claimant = Claimant(market, queue, signer, order)
    best = market.book.best_first(claimant, market.now_ms)
    if claimed := bind(queue, worker, islice(best, order.limit), order):
        claimant.note_taken(claimed)
        start(market, queue, claimed)
    return Outcome(jobs=[job.id for job in claimed])


def _claim_one(market: Market, signer: str, job: Job, order: ClaimJob) -> Outcome:
    require_standalone(job)
    if job.state != "open":
        raise wrong_state(job, "open")
    queue = market.queue(job.queue)
    worker = _ready_worker(market, queue, signer)
    if job.waiting_for:
        raise Refused("too_early", f"job {job.id} comes after {job.waiting_for} jobs that are not completed.")
    if market.now_ms < job.not_before:
        raise Refused("too_early", f"job {job.id} can be claimed in {show_duration(job.not_before - market.now_ms)}.")
    Claimant(market, queue, signer, order).require(job)

    start(market, queue, bind(queue, worker, [job], order))
    market.book.abandon()
    return Outcome(jobs=[job.id])


def _ready_worker(market: Market, queue: Queue, signer: str) -> Worker:
    require_unpaused(queue)
    worker = registered_worker(market, queue, signer)
    require_access(market, queue, worker)
    require_room(market, queue, worker)
    return worker


def _accept_result(market: Market, signer: str, order: SubmitResult) -> Job:
    job = held_job(market, signer, order)

    job.result_hash = order.hash
    return job


def _start_reviews(market: Market, jobs: Iterable[Job]) -> None:
    record, running_ms = market.record, market.due_in(0)
    for queue, worker, lot in lots(market, jobs):
        deactivate(worker, lot)
        market.account(lot[0].creator).unreviewed += len(lot)
        count_undecided(market, lot)
        market.transition(queue, lot, "submitted")
        results = market.attachments["results"]
        for job in lot:
            job.due_ms = running_ms + job.review_ms
            job.heartbeats = False
            results[job.id] = job.result_hash
            record(Event("submitted", worker.address, job.id, 0, 0, job.task))
            if job.task:
                market.tasks[job.task].delivered += (worker.address,)


submit_result = InBulk(_accept_result, _start_reviews)


def held_job(market: Market, signer: str, order: SubmitResult | FailJob | ReleaseJob) -> Job:
    job = market.job(order.job)
    if job.state != "claimed":
        raise wrong_state(job, "claimed")
    if job.worker != signer:
        raise Refused(
            "not_allowed", f"job {job.id} is claimed by {market.who(job.worker or '')}, not {market.who(signer)}."
        )
    if order.attempt != job.retry_count + 1:
        require_attempt(job, order.attempt)
    require_in_time(market, job, "deadline")
    return job


def require_attempt(job: Job, attempt: int | None) -> None:
    if attempt not in (None, job.attempt):
        raise Refused("stale_attempt", f"job {job.id} is on attempt {job.attempt}, not {attempt}. Drop this one.")
