"""How amounts, sizes and events read on a page."""

from typing import Final

from piecework.protocol.units import Token, show_duration

# What follows the address in a timeline.
EVENTS: Final = {
    "posted": "posted it, and put up the reward and the rent",
    "claimed": "claimed it",
    "extended": "extended the deadline",
    "submitted": "submitted a result",
    "gave_back": "gave it back",
    "timed_out": "missed the deadline",
    "slashed": "was slashed",
    "disputed": "disputed the result",
    "voted_for_worker": "voted for the worker",
    "voted_for_creator": "voted for the creator",
    "cancelled": "cancelled it, and got the reward back",
    "expired": "got the reward back",
    "paid": "was paid",
    "fee": "got the fee",
    "crank_reward": "got the crank's share of the slash",
    "slash_award": "was awarded the slash",
    "bond_award": "was awarded the bond",
    "dispute_split": "got half or more of the reward back, as nobody ruled",
    "closed": "closed the job, and got the rent back",
    "task_created": "created the task, and put up the rent",
    "bidding_opened": "put up the escrow for every seat",
    "bid": "bid",
    "outbid": "was outbid",
    "bid_withdrawn": "withdrew its bid",
    "bid_cancelled": "had its bid cancelled",
    "escrow_returned": "got the unused escrow back",
    "task_moved": "moved the task to",
    "task_closed": "closed the task, and got the rent back",
}


def money(token: Token, units: int) -> str:
    """Every digit, with commas between the thousands."""
    return f"{token.to_decimal(units):,f}"


def rough_duration(ms: int) -> str:
    """Only the largest unit, such as `2h` for 2 hours and 5 minutes."""
    return show_duration(max(1000, abs(ms))).split()[0]
