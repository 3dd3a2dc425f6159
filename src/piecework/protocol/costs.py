"""What a job or a task can cost its creator, and what it has cost."""

from collections.abc import Sequence
from typing import NamedTuple

from piecework.protocol.limits import MAX_OWN_RELEASES
from piecework.protocol.records import Job, Task, Terms


class Cost(NamedTuple):
    """`work` is rewards and bonds. `rent` comes back when the job or task is closed."""

    work: int
    rent: int


def share(amount: int, bps: int) -> int:
    return amount * bps // 10_000


def dispute_bond(reward: int, terms: Terms) -> int:
    return share(reward, terms.dispute_bond_bps)


def cancel_pay(job: Job, terms: Terms) -> int:
    """What cancelling a claimed job pays its worker."""
    return share(job.reward, terms.cancel_pay_bps)


def releases_left(work: Job | Task, worker: str) -> int:
    """How often an account can still release this work before that counts as giving it back."""
    return MAX_OWN_RELEASES - work.released_by.count(worker)


def has_lapsed(job: Job, terms: Terms) -> bool:
    """Whether it ended in a dispute on which the arbiters did not rule."""
    if job.state != "expired" or not job.contested:
        return False
    return sum(not vote.worker_wins for vote in job.votes) < terms.arbiter_threshold


def lapse_pay(job: Job, terms: Terms, stake: int, paid_before: int) -> int:
    """What a dispute with no ruling pays the worker: half of the reward, as far as the queue's cap allows.

    `paid_before` is the worker's `lapse_pay`.
    """
    half = job.reward - job.reward // 2
    if terms.lapse_cap_bps is None:
        return half
    return max(0, min(half, min(stake, share(job.slash, terms.lapse_cap_bps)) - paid_before))


def slash_for(stake: int, reward: int, terms: Terms) -> int:
    """What a claim puts at risk."""
    uncapped = share(stake, terms.slash_rate_bps)
    return uncapped if terms.slash_cap_bps is None else min(uncapped, share(reward, terms.slash_cap_bps))


def most_for_task(price: int, seats: int, rounds: int, terms: Terms) -> Cost:
    """Every seat at the full price, and all but the agreed result disputed. Each round leaves jobs that hold rent."""
    return Cost(seats * price + (seats - 1) * dispute_bond(price, terms), (1 + seats * rounds) * terms.job_rent)


def schedule_escrow(budget: int, reward: int, terms: Terms) -> Cost:
    """The budget, a rent for each job that it pays for, and one for the schedule."""
    return Cost(budget, (budget // reward + 1) * terms.job_rent)


def spent_on(job: Job, terms: Terms) -> int:
    """The part of its cost that is no longer in escrow for a worker to earn."""
    return 0 if job.state in ("open", "claimed", "submitted") else cost_of(job, terms)


def cost_of(job: Job, terms: Terms) -> int:
    """What a job has taken from its creator's wallet, without its rent. A dispute that is still open counts as lost."""
    if job.state not in ("expired", "cancelled"):
        return job.reward + job.bond
    if job.state == "cancelled":
        # It still has its worker if it was running. A task's job is cancelled only while it is a bid.
        return cancel_pay(job, terms) if job.worker and not job.task else 0
    if has_lapsed(job, terms):
        # The job does not say whether the cap kept the worker's part below a half.
        return job.reward - job.reward // 2
    return 0


def total_cost(record: Job | Task, jobs: Sequence[Job], terms: Terms) -> Cost:
    """`jobs` is the job itself with its checks, or the task's jobs."""
    rents = work = 0
    if isinstance(record, Task):
        # The escrow for a round's seats covers the jobs of its bids, which are open.
        seats, jobs = record.seats * (record.state == "accepting_bids"), [job for job in jobs if job.state != "open"]
        work, rents = seats * record.price, 1 + seats
    for job in jobs:
        work += cost_of(job, terms)
    return Cost(work, (rents + len(jobs)) * terms.job_rent)
