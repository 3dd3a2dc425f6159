"""What each key would get if the market ended now."""

from operator import attrgetter

from piecework.protocol.costs import lapse_pay, share
from piecework.protocol.delta import worker_key
from piecework.rules.market import Market


def exit_values(market: Market) -> dict[str, int]:
    """The exit value of every account. They add up to the supply, and need only the jobs that are live.

    Everything goes back to whoever put it in, except that a delivered job's reward is split as by `expire_dispute`,
    oldest job first.
    """
    # `escrowed` has a creator's rewards, rents, bonds and bidding escrow, which covers the jobs of standing bids.
    values = {address: account.wallet + account.escrowed for address, account in market.accounts.items()}
    for worker in market.workers.values():
        if worker.stake:
            values[worker.address] += worker.stake
    paid = {key: worker.lapse_pay for key, worker in market.workers.items()}
    delivered = [job for job in market.jobs.values() if job.state in ("submitted", "disputed")]
    for job in sorted(delivered, key=attrgetter("id")):
        assert job.worker is not None
        key, terms = worker_key(job.queue, job.worker), market.queues[job.queue].terms
        pay = lapse_pay(job, terms, market.workers[key].stake, paid[key])
        paid[key] += pay
        fee = share(pay, terms.fee_bps)
        values[job.creator] -= pay
        values[job.worker] += pay - fee
        values[market.genesis.operator] += fee
    return values
