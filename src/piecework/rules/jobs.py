"""What a creator does with a job."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from piecework.protocol.costs import cancel_pay
from piecework.protocol.delta import job_key
from piecework.protocol.errors import Refused
from piecework.protocol.events import Event
from piecework.protocol.instructions import ApproveResult, CancelJob, CloseJob, CreateJob, ExtendDeadline
from piecework.protocol.limits import MAX_DURATION_MS
from piecework.protocol.records import TERMINAL, Job, Queue
from piecework.protocol.transactions import Outcome
from piecework.protocol.units import show_duration
from piecework.rules import caps
from piecework.rules.bulk import ByQueue, InBulk
from piecework.rules.guards import (
    checked_heartbeat,
    require_closer,
    require_creator,
    require_creator_until_due,
    require_in_time,
    require_member,
    require_poster,
    require_standalone,
    require_timeout,
    require_unpaused,
    wrong_state,
)
from piecework.rules.market import Market, by_kind
from piecework.rules.matching import checked_addresses
from piecework.rules.pipelines import count_awaited, end_unfinished, require_unneeded
from piecework.rules.settlement import complete, lots, pay, unbind, worker_of


def checked_periods(queue: Queue, order: CreateJob) -> tuple[int, int]:
    """The job's review and heartbeat."""
    heartbeat_ms, least_ms, longest_ms = order.heartbeat_ms, queue.terms.min_timeout_ms, queue.terms.review_ms
    if order.timeout_ms < least_ms or heartbeat_ms < least_ms:
        require_timeout(queue, order.timeout_ms)
        heartbeat_ms = checked_heartbeat(queue, heartbeat_ms)
    if order.review_ms is not None and order.review_ms > longest_ms:
        raise Refused("invalid", f"a review in queue {queue.name} lasts at most {show_duration(longest_ms)}.")
    return longest_ms if order.review_ms is None else order.review_ms, heartbeat_ms


@contextmanager
def posting(market: Market, signer: str, name: str) -> Iterator[Callable[[CreateJob], Outcome]]:
    queue = market.queue(name)
    terms, creator = queue.terms, require_member(market, signer, even_removed=True)
    first_id, wallet_before = market.totals.last_job + 1, creator.wallet
    posted: list[Job] = []
    posted_by, cap_left = market.acting_key, caps.cap_left(market)
    # What has to stay in the wallet, because of the signing key's cap.
    floor = 0 if cap_left is None else max(0, wallet_before - cap_left)

    def find(id: int) -> Job:
        return posted[id - first_id] if 0 <= id - first_id < len(posted) else market.job(id)

    def post(order: CreateJob) -> Outcome:
        key = order.idempotency_key and job_key(name, signer, order.idempotency_key)
        if key and (existing := market.keys.get(key)):
            return _repeat(find(existing), order)
        if not posted:
            # Only now, so that a member that may no longer post can still find the jobs of its named runs.
            require_poster(market, queue, signer)
            require_unpaused(queue)
        review_ms, heartbeat_ms = checked_periods(queue, order)
        cost = order.reward + terms.job_rent
        if creator.wallet - floor < cost:
            purpose = f"a job with {market.show(order.reward)} reward and {market.show(terms.job_rent)} rent"
            caps.require_cap(market, cost, purpose, pending=wallet_before - creator.wallet)
            market.require_funds(signer, cost, purpose)

        id = first_id + len(posted)
        job = Job(
            id,
            queue.name,
            sys.intern(order.kind),
            creator.address,
            order.reward,
            order.timeout_ms,
            review_ms,
            order.max_retries,
            order.priority,
            order.not_before,
            market.now_ms,
            order.payload_hash,
        )
        job.newcomer_limit = order.newcomer_limit
        job.heartbeat_ms = heartbeat_ms
        job.posted_by = posted_by
        if order.needs:
            # The jobs of a batch share one dictionary, which is larger than a job.
            job.needs = posted[-1].needs if posted and posted[-1].needs == order.needs else order.needs
        if order.workers or order.exclude:
            job.workers = order.workers and checked_addresses(order.workers)
            job.exclude = checked_addresses(order.exclude)
        if order.after:
            job.after, job.waiting_for = order.after, count_awaited(market, signer, order.after, find)
            market.book.dependents.add(job)
        market.debit("posted", creator, cost, id)
        posted.append(job)
        if key:
            job.idempotency_key = order.idempotency_key
            market.set_key(key, id)
        return Outcome(id)

    yield post
    market.hold(queue, creator, wallet_before - creator.wallet)
    market.add_jobs(queue, posted)
    for alike in by_kind(posted):
        market.tally(alike[0]).posted += len(alike)
    market.book.offer(posted, market.now_ms)
    if payloads := {job.id: job.payload_hash for job in posted if job.payload_hash is not None}:
        market.attachments["payloads"] |= payloads


create_job = ByQueue(posting)


def _repeat(job: Job, order: CreateJob) -> Outcome:
    if (job.kind, job.reward, job.payload_hash, job.after) == (
        order.kind,
        order.reward,
        order.payload_hash,
        order.after,
    ):
        return Outcome(job=job.id, existing=True)
    return Outcome(
        job=job.id,
        code="key_conflict",
        message=f"job {job.id} has this key, with another kind, reward, payload or `after`. "
        "Close it, or use another key.",
    )


def cancel_job(market: Market, signer: str, order: CancelJob) -> None:
    job = market.job(order.job)
    require_standalone(job)
    require_creator(market, job, signer)
    if job.state == "claimed" and order.running:
        require_in_time(market, job, "deadline")
    elif job.state == "claimed":
        raise Refused(
            "wrong_state",
            f"job {job.id} is claimed. To stop its worker, who is paid a share: "
            f"piecework job cancel {job.id} --running",
        )
    elif job.state != "open":
        raise wrong_state(job, "open", "claimed") if order.running else wrong_state(job, "open")

    queue, paid = market.queue(job.queue), 0
    if job.state == "claimed":
        worker = worker_of(market, queue, job)
        unbind(worker, job)
        if paid := cancel_pay(job, queue.terms):
            pay(market, queue, worker, [job], [paid])
    else:
        market.book.abandon()
    market.end_escrow("cancelled", queue, job, job.reward - paid)
    end_unfinished(market, queue, job, "cancelled")


def extend_deadline(market: Market, signer: str, order: ExtendDeadline) -> None:
    job = market.job(order.job)
    require_creator(market, job, signer)
    if job.state != "claimed":
        raise wrong_state(job, "claimed")
    require_in_time(market, job, "deadline")
    room_ms = market.due_in(MAX_DURATION_MS) - job.due_ms
    if order.by_ms > room_ms:
        raise Refused("invalid", f"a deadline is at most 30 days away: add {show_duration(max(0, room_ms))} at most.")

    if job.heartbeats:
        job.extended_ms += order.by_ms
    market.move_job(market.queue(job.queue), job, "claimed", job.due_ms + order.by_ms)
    market.record(Event("extended", job.creator, job.id, task=job.task))


def _accept_approval(market: Market, signer: str, order: ApproveResult) -> Job:
    job = market.job(order.job)
    if job.state != "submitted":
        raise wrong_state(job, "submitted")
    require_creator_until_due(market, job, signer, "review")
    return job


def approve(market: Market, jobs: Iterable[Job]) -> None:
    for queue, worker, lot in lots(market, jobs):
        market.account(lot[0].creator).unreviewed -= len(lot)
        complete(market, queue, worker, lot)


approve_result = InBulk(_accept_approval, approve)


def close_job(market: Market, signer: str, order: CloseJob) -> None:
    job = market.job(order.job)
    require_standalone(job)
    require_closer(market, job, signer)
    if job.state not in TERMINAL:
        raise wrong_state(job, *TERMINAL)
    if market.book.dependents:
        require_unneeded(market, job)

    if job.payload_hash is not None:
        market.attachments["payloads"][job.id] = None
    if job.idempotency_key is not None:
        market.free_key(job_key(job.queue, job.creator, job.idempotency_key))
    close(market, market.queue(job.queue), job)


def close(market: Market, queue: Queue, job: Job) -> None:
    """Return a finished job's rent, and delete it with what its worker and its dispute added."""
    market.end_escrow("closed", queue, job, queue.terms.job_rent)
    market.close_job(queue, job)
    if job.result_hash is not None:
        market.attachments["results"][job.id] = None
    if job.error_hash is not None:
        market.attachments["errors"][job.id] = None
    if job.reason_hash is not None:
        market.attachments["reasons"][job.id] = None
