"""Schedules: a budget in escrow, from which the node posts a job at each tick."""

from piecework.protocol.costs import schedule_escrow
from piecework.protocol.delta import owned_key
from piecework.protocol.errors import Refused
from piecework.protocol.instructions import CreateJob, CreateSchedule, FireSchedule, RemoveSchedule
from piecework.protocol.keys import short
from piecework.protocol.limits import MAX_SCHEDULES
from piecework.protocol.records import Schedule
from piecework.protocol.transactions import Outcome
from piecework.rules.guards import require_node, require_poster, require_unpaused
from piecework.rules.jobs import checked_periods, posting
from piecework.rules.market import Market
from piecework.rules.matching import checked_addresses

_JOB_FIELDS = [name for name in CreateSchedule.__struct_fields__ if name in CreateJob.__struct_fields__]


def create_schedule(market: Market, signer: str, order: CreateSchedule) -> Outcome | None:
    queue = market.queue(order.queue)
    creator = require_poster(market, queue, signer)
    key, job = owned_key(signer, order.name), CreateJob(**{name: getattr(order, name) for name in _JOB_FIELDS})
    if (known := market.schedules.get(key)) is not None:
        if (known.job, known.cron, known.tz, known.budget) == (job, order.cron, order.tz, order.budget):
            return Outcome(existing=True)
        raise Refused("key_conflict", f"schedule {order.name} exists, and differs. Remove it, or use another name.")
    require_unpaused(queue)
    checked_periods(queue, job)
    checked_addresses((*(job.workers or ()), *job.exclude))
    if market.schedules.count(signer) >= MAX_SCHEDULES:
        raise Refused("at_capacity", f"{market.who(signer)} has {MAX_SCHEDULES} schedules. Remove one first.")
    escrow = sum(schedule_escrow(order.budget, order.reward, queue.terms))
    market.require_funds(signer, escrow, "the budget, with a rent for each of its jobs,")

    market.totals.last_schedule = id = market.totals.last_schedule + 1
    schedule = Schedule(
        id=id,
        creator=signer,
        name=order.name,
        cron=order.cron,
        tz=order.tz,
        job=job,
        budget=order.budget,
        left=order.budget,
        escrow=escrow,
        last_tick_ms=market.now_ms,
        posted_by=market.acting_key,
    )
    market.put("schedules", key, schedule)
    queue.scheduled += escrow
    market.escrow("posted", queue, creator, escrow, 0, detail=order.name)
    if job.payload_hash is not None:
        market.attachments["schedule_payloads"][id] = job.payload_hash
    return None


def remove_schedule(market: Market, signer: str, order: RemoveSchedule) -> None:
    delete_schedule(market, _schedule(market, signer, order.name))


def delete_schedule(market: Market, schedule: Schedule) -> None:
    _return_escrow(market, schedule, schedule.escrow)
    market.put("schedules", owned_key(schedule.creator, schedule.name), None)
    if schedule.job.payload_hash is not None:
        market.attachments["schedule_payloads"][schedule.id] = None


def fire_schedule(market: Market, node: str, order: FireSchedule) -> Outcome:
    require_node(market, node)
    schedule = _schedule(market, order.creator, order.name)
    if order.tick_ms <= schedule.last_tick_ms:
        raise Refused("too_late", f"schedule {order.name} has had the tick at {schedule.last_tick_ms} already.")
    if order.tick_ms > market.now_ms:
        raise Refused("too_early", f"the tick at {order.tick_ms} is still to come.")
    require_can_fire(market, schedule)

    # The money passes through the wallet, so that the job is posted, and shows in a statement, like any other.
    _return_escrow(market, schedule, schedule.job.reward + market.queue(schedule.job.queue).terms.job_rent)
    with posting(market, schedule.creator, schedule.job.queue) as post:
        outcome = post(schedule.job)
    job = market.jobs[market.totals.last_job]
    job.schedule, job.posted_by = schedule.name, schedule.posted_by
    if job.payload_hash is not None:
        market.scheduled_payloads[job.payload_hash] = schedule.id
    schedule.left -= job.reward
    schedule.last_tick_ms, schedule.last_job = order.tick_ms, job.id
    schedule.fired += 1
    market.put("schedules", owned_key(schedule.creator, schedule.name), schedule)
    return outcome


def require_can_fire(market: Market, schedule: Schedule, now_ms: int | None = None) -> None:
    """Refuses, with the reason, while a schedule cannot post its job."""
    if schedule.left < schedule.job.reward:
        raise Refused(
            "insufficient_funds", f"schedule {schedule.name} has spent its budget. Remove it and add it again."
        )
    if schedule.posted_by is not None:
        grant = market.grants[schedule.posted_by]
        if not (grant.is_live(market.now_ms if now_ms is None else now_ms) and "post" in grant.can):
            raise Refused(
                "not_allowed",
                f"schedule {schedule.name} was made by key {short(grant.key)}, which may no longer post. "
                "Grant that again, or remove the schedule.",
            )
    queue = market.queues[schedule.job.queue]
    require_poster(market, queue, schedule.creator)
    require_unpaused(queue)


def _schedule(market: Market, creator: str, name: str) -> Schedule:
    schedule = market.schedules.get(owned_key(creator, name))
    if schedule is None:
        raise Refused("not_found", f"{market.who(creator)} has no schedule {name}. See: piecework schedule list")
    return schedule


def _return_escrow(market: Market, schedule: Schedule, amount: int) -> None:
    queue, creator = market.queue(schedule.job.queue), market.account(schedule.creator)
    schedule.escrow -= amount
    queue.scheduled -= amount
    queue.vault -= amount
    creator.escrowed -= amount
    market.credit("escrow_returned", creator, amount, detail=schedule.name)
