"""Disputes, and the arbiters' rulings."""

from piecework.protocol.costs import dispute_bond, lapse_pay
from piecework.protocol.errors import Refused
from piecework.protocol.events import Event
from piecework.protocol.instructions import DisputeResult, ExpireDispute, ResolveDispute
from piecework.protocol.records import Job, Queue, Vote
from piecework.rules.guards import require_creator, require_in_time, require_passed, wrong_state
from piecework.rules.market import Market
from piecework.rules.pipelines import end_unfinished
from piecework.rules.settlement import compensate, complete, decide, expire, pay, plus, take_slash, worker_of


def dispute_result(market: Market, signer: str, order: DisputeResult) -> None:
    job = market.job(order.job)
    require_creator(market, job, signer)
    if job.state != "submitted":
        raise wrong_state(job, "submitted")
    require_in_time(market, job, "review")
    queue = market.queue(job.queue)
    bond = dispute_bond(job.reward, queue.terms)
    market.require_funds(signer, bond, "the dispute's bond")

    creator = market.account(signer)
    creator.unreviewed -= 1
    market.escrow("disputed", queue, creator, bond, job.id, job.task)
    queue.bonds += bond
    _count_open(market, queue, job, +1)
    job.bond = bond
    job.contested = True
    if order.reason_hash is not None:
        job.reason_hash = market.attachments["reasons"][job.id] = order.reason_hash
    if job.task:
        market.tasks[job.task].contested = True
    market.move_job(queue, job, "disputed", market.due_in(queue.terms.arbitration_ms))


def resolve_dispute(market: Market, arbiter: str, order: ResolveDispute) -> None:
    job = market.job(order.job)
    queue = market.queue(job.queue)
    if arbiter not in queue.terms.arbiters:
        raise Refused("not_allowed", f"{market.who(arbiter)} is not an arbiter of queue {queue.name}. Use one's key.")
    if job.state != "disputed":
        raise wrong_state(job, "disputed")
    require_in_time(market, job, "arbitration")
    if any(vote.arbiter == arbiter for vote in job.votes):
        raise Refused("already_voted", f"{market.who(arbiter)} has voted on job {job.id}, and a vote is final.")

    job.votes += (Vote(arbiter, order.worker_wins),)
    market.rewrite(job)
    market.record(
        Event("voted_for_worker" if order.worker_wins else "voted_for_creator", arbiter, job.id, task=job.task)
    )
    if sum(vote.worker_wins == order.worker_wins for vote in job.votes) < queue.terms.arbiter_threshold:
        return
    _count_open(market, queue, job, -1)
    queue.disputes_ruled += 1
    if order.worker_wins:
        _rule_for_worker(market, queue, job)
    else:
        _rule_for_creator(market, queue, job)


def expire_dispute(market: Market, cranker: str, order: ExpireDispute) -> None:
    job = market.job(order.job)
    if job.state != "disputed":
        raise wrong_state(job, "disputed")
    require_passed(market, job, "arbitration")

    queue = market.queue(job.queue)
    worker = worker_of(market, queue, job)
    decide(market, worker, [job], completed=False)
    paid = lapse_pay(job, queue.terms, worker.stake, worker.lapse_pay)
    market.refund("dispute_split", queue, job, job.reward - paid)
    _award_bond(market, queue, job, job.creator)
    if paid:
        pay(market, queue, worker, [job], [paid])
    if queue.terms.lapse_cap_bps is not None:
        worker.lapse_pay += paid
    end_unfinished(market, queue, job, "expired")
    _count_open(market, queue, job, -1)
    queue.disputes_lapsed += 1
    if job.worker != job.creator:
        worker.disputes_lapsed += 1
        market.account(job.creator).disputes_lapsed += 1


def _count_open(market: Market, queue: Queue, job: Job, step: int) -> None:
    queue.disputes_open += step
    if job.worker != job.creator:
        worker_of(market, queue, job).disputes_open += step
        market.account(job.creator).disputes_open += step


def _rule_for_worker(market: Market, queue: Queue, job: Job) -> None:
    assert job.worker is not None
    worker = worker_of(market, queue, job)
    complete(market, queue, worker, [job])
    _award_bond(market, queue, job, job.worker)
    tally = market.tally(job)
    tally.bonds = plus(tally.bonds, job.bond)
    if job.worker != job.creator:
        worker.disputes_won += 1
        market.account(job.creator).disputes_lost += 1


def _rule_for_creator(market: Market, queue: Queue, job: Job) -> None:
    worker = worker_of(market, queue, job)
    decide(market, worker, [job], completed=False)
    compensate(market, queue, job, take_slash(market, queue, worker, job, job.slash))
    _award_bond(market, queue, job, job.creator)
    expire(market, queue, job)
    if job.worker != job.creator:
        worker.disputes_lost += 1
        market.account(job.creator).disputes_won += 1


def _award_bond(market: Market, queue: Queue, job: Job, winner: str) -> None:
    market.account(job.creator).escrowed -= job.bond
    queue.bonds -= job.bond
    market.release("bond_award", queue, winner, job.bond, job.id, job.task)
