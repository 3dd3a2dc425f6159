"""A claim, from taking a job to delivering it, giving it back or missing its deadline."""

from collections.abc import Iterable
from itertools import islice

from piecework.protocol.costs import releases_left, share
from piecework.protocol.errors import Refused
from piecework.protocol.events import Event
from piecework.protocol.instructions import ClaimJob, FailJob, ReclaimExpired, ReclaimSilent, ReleaseJob, SubmitResult
from piecework.protocol.keys import short
from piecework.protocol.limits import FREE_RELEASE_MS, HOUR, MAX_RELEASES
from piecework.protocol.records import Job, Queue, Worker
from piecework.protocol.transactions import Outcome
from piecework.protocol.units import show_duration
from piecework.rules.bulk import InBulk
from piecework.rules.guards import (
    require_accounts,
    require_in_time,
    require_node,
    require_passed,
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
    expire,
    lots,
    start,
    take_slash,
    unbind,
    worker_of,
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
    if market.now_ms < job.not_before:
        raise Refused("too_early", f"job {job.id} can be claimed in {show_duration(job.not_before - market.now_ms)}.")
    Claimant(market, queue, signer, order).require(job)

    start(market, queue, bind(queue, worker, [job], order))
    market.book.abandon()
    return Outcome(jobs=[job.id])


def _ready_worker(market: Market, queue: Queue, signer: str) -> Worker:
    require_unpaused(queue)
    worker = registered_worker(market, queue, signer)
    require_access(queue, worker)
    require_room(market, queue, worker)
    return worker


def _accept_result(market: Market, signer: str, order: SubmitResult) -> Job:
    job = _held_job(market, signer, order)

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


def fail_job(market: Market, signer: str, order: FailJob) -> None:
    job = _held_job(market, signer, order)

    if order.reason_hash is not None:
        job.error_hash = market.attachments["errors"][job.id] = order.reason_hash
        job.error_by = job.worker
    _give_back(market, job)


def _give_back(market: Market, job: Job) -> None:
    queue = market.queue(job.queue)
    worker = worker_of(market, queue, job)
    market.record(Event("gave_back", worker.address, job.id, task=job.task))
    _charge_for_giving_back(market, queue, worker, job)
    if job.worker != job.creator:
        worker.given_back += 1
    _count_failure(market, queue, worker, job, min(HOUR, queue.terms.retry_backoff_ms << job.retry_count))


def _charge_for_giving_back(market: Market, queue: Queue, worker: Worker, job: Job) -> None:
    slashed = take_slash(market, queue, worker, job, share(job.slash, queue.terms.fail_slash_bps))
    market.release("slash_award", queue, market.genesis.operator, slashed, job.id, job.task)


def release_job(market: Market, signer: str, order: ReleaseJob) -> None:
    job = _claimed_job(market, order.job)
    if signer == market.genesis.node and job.heartbeats:
        _require_attempt(job, order.attempt)
    else:
        _held_job(market, signer, order)
    if order.holder is not None and order.holder != job.holder:
        raise Refused("stale_attempt", f"job {job.id} has been claimed again, by another process. Drop this one.")

    queue = market.queue(job.queue)
    worker, work = worker_of(market, queue, job), market.tasks[job.task] if job.task else job
    if releases_left(work, worker.address) <= 0:
        _give_back(market, job)
        return
    market.record(Event("gave_back", worker.address, job.id, task=job.task, detail="unstarted"))
    if market.has_passed(job.claimed_ms + FREE_RELEASE_MS):
        _charge_for_giving_back(market, queue, worker, job)
    unbind(worker, job)
    is_free = len(work.released_by) < MAX_RELEASES
    if is_free:
        work.released_by += (worker.address,)
    if is_free and not job.task:
        _reopen(market, queue, job, 0)
    else:
        # A task's job has no retries, so it expires.
        _retry_or_expire(market, queue, job, 0)


def reclaim_expired(market: Market, cranker: str, order: ReclaimExpired) -> None:
    job = _claimed_job(market, order.job)
    require_passed(market, job, "deadline")
    require_accounts(market, cranker)

    _reclaim(market, cranker, job, None)


def reclaim_silent(market: Market, node: str, order: ReclaimSilent) -> None:
    require_node(market, node)
    job = _claimed_job(market, order.job)
    if not (job.heartbeats and job.heartbeat_ms):
        raise Refused("not_allowed", f"no heartbeats are owed for job {job.id}, so only its deadline counts.")
    if market.due_in(0) < job.claimed_ms + job.heartbeat_ms:
        raise Refused("too_early", f"job {job.id} was claimed less than {show_duration(job.heartbeat_ms)} ago.")

    _reclaim(market, node, job, "silent")


def _reclaim(market: Market, cranker: str, job: Job, detail: str | None) -> None:
    queue = market.queue(job.queue)
    worker = worker_of(market, queue, job)
    market.record(Event("timed_out", worker.address, job.id, task=job.task, detail=detail))
    slashed = take_slash(market, queue, worker, job, job.slash)
    crank_share = share(slashed, queue.terms.crank_reward_bps)
    market.release("crank_reward", queue, cranker, crank_share, job.id, job.task)
    market.release("slash_award", queue, job.creator, slashed - crank_share, job.id, job.task)
    if job.worker != job.creator:
        worker.expired += 1
    _count_failure(market, queue, worker, job, 0)


def _claimed_job(market: Market, id: int) -> Job:
    job = market.job(id)
    if job.state != "claimed":
        raise wrong_state(job, "claimed")
    return job


def _held_job(market: Market, signer: str, order: SubmitResult | FailJob | ReleaseJob) -> Job:
    job = market.job(order.job)
    if job.state != "claimed":
        raise wrong_state(job, "claimed")
    if job.worker != signer:
        raise Refused("not_allowed", f"job {job.id} is claimed by {short(job.worker or '')}, not {short(signer)}.")
    if order.attempt != job.retry_count + 1:
        _require_attempt(job, order.attempt)
    require_in_time(market, job, "deadline")
    return job


def _require_attempt(job: Job, attempt: int | None) -> None:
    if attempt not in (None, job.attempt):
        raise Refused("stale_attempt", f"job {job.id} is on attempt {job.attempt}, not {attempt}. Drop this one.")


def _count_failure(market: Market, queue: Queue, worker: Worker, job: Job, backoff_ms: int) -> None:
    unbind(worker, job)
    if worker.address not in job.failed_by:
        job.failed_by += (worker.address,)
    _retry_or_expire(market, queue, job, backoff_ms)


def _retry_or_expire(market: Market, queue: Queue, job: Job, backoff_ms: int) -> None:
    if job.retry_count >= job.max_retries:
        expire(market, queue, job)
    else:
        job.retry_count += 1
        _reopen(market, queue, job, backoff_ms)


def _reopen(market: Market, queue: Queue, job: Job, backoff_ms: int) -> None:
    job.not_before = market.now_ms + backoff_ms
    job.worker = job.holder = None
    job.slash = 0
    market.move_job(queue, job, "open")
    market.book.offer([job], market.now_ms)
