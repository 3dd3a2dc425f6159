"""How a claimed job comes back without a result, and whether it is tried again."""

from piecework.protocol.costs import releases_left, share
from piecework.protocol.errors import Refused
from piecework.protocol.events import Event
from piecework.protocol.instructions import EndJob, FailJob, ReclaimExpired, ReclaimSilent, ReleaseJob
from piecework.protocol.limits import FREE_RELEASE_MS, HOUR, MAX_RELEASES
from piecework.protocol.records import Delay, Job, Queue, Setback, Worker
from piecework.protocol.units import show_duration
from piecework.rules.claims import held_job, require_attempt
from piecework.rules.guards import (
    require_accounts,
    require_node,
    require_passed,
    wrong_state,
)
from piecework.rules.market import Market
from piecework.rules.matching import AT_WORK_MS, others_at_work, others_could_take
from piecework.rules.pipelines import end_unfinished
from piecework.rules.settlement import (
    compensate,
    expire,
    take_slash,
    unbind,
    worker_of,
)


def fail_job(market: Market, signer: str, order: FailJob) -> None:
    job = held_job(market, signer, order)

    if order.reason_hash is not None:
        job.error_hash = market.attachments["errors"][job.id] = order.reason_hash
        job.error_by = job.worker
    _give_back(market, job, order)


def _give_back(market: Market, job: Job, order: FailJob) -> None:
    queue = market.queue(job.queue)
    worker = worker_of(market, queue, job)
    market.record(Event("gave_back", worker.address, job.id, task=job.task, detail="rejected" if order.final else None))
    _charge_for_giving_back(market, queue, worker, job)
    if job.worker != job.creator:
        worker.given_back += 1
    _count_failure(worker, job, "rejected" if order.final else "failed")
    if order.final:
        _reject(market, queue, job, worker.address)
    else:
        _retry_or_expire(market, queue, job, _back_off(market, queue, job, worker.address, order.retry_after_ms))


def _reject(market: Market, queue: Queue, job: Job, worker: str) -> None:
    """One stranger's word does not end a job that another account could do."""
    is_second, job.rejected_by = job.rejected_by is not None, worker
    if is_second or worker == job.creator or not others_could_take(market, queue, job, (worker,)):
        expire(market, queue, job)
    else:
        _retry_or_expire(market, queue, job, 0)


def _back_off(market: Market, queue: Queue, job: Job, worker: str, asked_ms: int | None) -> int:
    """How long the job is kept from everyone. A stranger's wish to wait binds itself, until a second one agrees."""
    usual_ms = min(HOUR, queue.terms.retry_backoff_ms << job.retry_count)
    if asked_ms is None:
        return usual_ms
    if worker == job.creator:
        return asked_ms
    earlier, job.delay = job.delay, Delay(worker, market.now_ms + asked_ms)
    return max(usual_ms, min(asked_ms, earlier.until_ms - market.now_ms)) if earlier else usual_ms


def end_job(market: Market, cranker: str, order: EndJob) -> None:
    job = market.job(order.job)
    if job.state != "open" or not job.due_ms:
        raise Refused("wrong_state", f"job {job.id} is {job.state}, and not due to be ended.")
    require_passed(market, job, "last chance")

    queue = market.queue(job.queue)
    if job.failed_after:
        market.refund("cancelled", queue, job, job.reward)
        end_unfinished(market, queue, job, "cancelled")
    elif any(others_at_work(market, queue, job, job.failed_by, or_busy=True)):
        # Or one account could reject a whole backlog while the others are busy. Each wait doubles the time so far.
        job.due_ms = market.due_in(min(HOUR, max(AT_WORK_MS, market.now_ms - job.not_before)))
        market.rewrite(job)
    else:
        job.setback = "rejected"
        expire(market, queue, job)
        market.book.abandon()


def _charge_for_giving_back(market: Market, queue: Queue, worker: Worker, job: Job) -> None:
    slashed = take_slash(market, queue, worker, job, share(job.slash, queue.terms.fail_slash_bps))
    market.release("slash_award", queue, market.genesis.operator, slashed, job.id, job.task)


def release_job(market: Market, signer: str, order: ReleaseJob) -> None:
    job = _claimed_job(market, order.job)
    if signer == market.genesis.node and job.heartbeats:
        require_attempt(job, order.attempt)
    else:
        held_job(market, signer, order)
    if order.holder is not None and order.holder != job.holder:
        raise Refused("stale_attempt", f"job {job.id} has been claimed again, by another process. Drop this one.")

    queue = market.queue(job.queue)
    worker, work = worker_of(market, queue, job), market.tasks[job.task] if job.task else job
    if releases_left(work, worker.address) <= 0:
        _give_back(market, job, FailJob(job.id))
        return
    market.record(Event("gave_back", worker.address, job.id, task=job.task, detail="unstarted"))
    if market.has_passed(job.claimed_ms + FREE_RELEASE_MS):
        _charge_for_giving_back(market, queue, worker, job)
    unbind(worker, job)
    job.setback = "released"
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

    _reclaim(market, cranker, job, "timed_out")


def reclaim_silent(market: Market, node: str, order: ReclaimSilent) -> None:
    require_node(market, node)
    job = _claimed_job(market, order.job)
    if not (job.heartbeats and job.heartbeat_ms):
        raise Refused("not_allowed", f"no heartbeats are owed for job {job.id}, so only its deadline counts.")
    if market.due_in(0) < job.claimed_ms + job.heartbeat_ms:
        raise Refused("too_early", f"job {job.id} was claimed less than {show_duration(job.heartbeat_ms)} ago.")

    _reclaim(market, node, job, "silent")


def _reclaim(market: Market, cranker: str, job: Job, setback: Setback) -> None:
    detail = setback if setback == "silent" else None
    queue = market.queue(job.queue)
    worker = worker_of(market, queue, job)
    market.record(Event("timed_out", worker.address, job.id, task=job.task, detail=detail))
    slashed = take_slash(market, queue, worker, job, job.slash)
    crank_share = share(slashed, queue.terms.crank_reward_bps)
    market.release("crank_reward", queue, cranker, crank_share, job.id, job.task)
    compensate(market, queue, job, slashed - crank_share)
    if job.worker != job.creator:
        worker.expired += 1
    _count_failure(worker, job, setback)
    _retry_or_expire(market, queue, job, 0)


def _claimed_job(market: Market, id: int) -> Job:
    job = market.job(id)
    if job.state != "claimed":
        raise wrong_state(job, "claimed")
    return job


def _count_failure(worker: Worker, job: Job, setback: Setback) -> None:
    job.setback = setback
    unbind(worker, job)
    if worker.address not in job.failed_by:
        job.failed_by += (worker.address,)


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
    market.move_job(queue, job, "open", market.due_in(backoff_ms + AT_WORK_MS) if job.rejected_by else 0)
    market.book.offer([job], market.now_ms)
