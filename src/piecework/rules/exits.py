"""What each key would get if the market ended now."""

from piecework.protocol.costs import share
from piecework.rules.market import Market


def exit_values(market: Market) -> dict[str, int]:
    """The exit value of every account. They add up to the supply, and need only the jobs that are live.

    Everything goes back to whoever put it in, except that a delivered job's reward is split as by `expire_dispute`.
    """
    # `escrowed` has a creator's rewards, rents, bonds and bidding escrow, which covers the jobs of standing bids.
    values = {address: account.wallet + account.escrowed for address, account in market.accounts.items()}
    for worker in market.workers.values():
        if worker.stake:
            values[worker.address] += worker.stake
    for job in market.jobs.values():
        if job.state in ("submitted", "disputed"):
            assert job.worker is not None
            pay = job.reward - job.reward // 2
            fee = share(pay, market.queues[job.queue].terms.fee_bps)
            values[job.creator] -= pay
            values[job.worker] += pay - fee
            values[market.genesis.operator] += fee
    return values
