"""How amounts, sizes and events read on a page."""

from typing import Final

from piecework.protocol.events import Event
from piecework.protocol.limits import DAY, HOUR, MINUTE, SECOND
from piecework.protocol.units import Token, show_duration

# What follows the name in a timeline.
EVENTS: Final = {
    "posted": "posted it, and put up the reward and the rent",
    "claimed": "claimed it",
    "extended": "extended the deadline",
    "submitted": "submitted a result",
    "gave_back": "failed, and gave it back",
    "timed_out": "missed the deadline",
    "slashed": "{was} slashed",
    "disputed": "disputed the result",
    "voted_for_worker": "voted for the worker",
    "voted_for_creator": "voted for the creator",
    "cancelled": "cancelled it, and got the reward back",
    "expired": "got the reward back",
    "paid": "{was} paid",
    "fee": "got the fee",
    "crank_reward": "got the crank's share of the slash",
    "slash_award": "{was} awarded the slash",
    "bond_award": "{was} awarded the bond",
    "dispute_split": "got half or more of the reward back, as nobody ruled",
    "closed": "closed the job, and got the rent back",
    "task_created": "created the task, and put up the rent",
    "bidding_opened": "put up the escrow for every seat",
    "bid": "bid",
    "outbid": "{was} outbid",
    "bid_withdrawn": "withdrew {its} bid",
    "bid_cancelled": "had {its} bid cancelled",
    "escrow_returned": "got the unused escrow back",
    "task_moved": "moved the task to",
    "task_closed": "closed the task, and got the rent back",
}
_DETAILED_EVENTS: Final[dict[tuple[str, str | None], str]] = {
    ("gave_back", "unstarted"): "gave it back unstarted",
    ("gave_back", "rejected"): "rejected it, as a job that can never succeed",
    ("timed_out", "silent"): "went silent, and lost it",
}
# For what the market did by itself: the words before its cause, and those that follow the creator's name.
CAUSED_EVENTS: Final = {
    "posted": ("It was posted", "put up the reward and the rent"),
    "cancelled": ("It was cancelled", "got the reward back"),
    "closed": ("The job was closed", "got the rent back"),
    "task_closed": ("The task was closed", "got the rent back"),
}


def deed(event: Event, *, by_reader: bool) -> str:
    words = _DETAILED_EVENTS.get((event.what, event.detail)) or EVENTS.get(event.what, event.what.replace("_", " "))
    return words.format(was="were", its="your") if by_reader else words.format(was="was", its="its")


def state_label(state: str) -> str:
    """A job is `expired` whenever it ended with no accepted result, which is rarely because time ran out."""
    return "Failed" if state == "expired" else state.replace("_", " ").capitalize()


def money(token: Token, units: int) -> str:
    """Every digit, with commas between the thousands."""
    return f"{token.to_decimal(units):,f}"


def rough_duration(ms: int) -> str:
    """Such as `1h 59m`, with seconds only under ten minutes."""
    ms = max(SECOND, abs(ms))
    unit = SECOND if ms < 10 * MINUTE else MINUTE if ms < DAY else HOUR
    return show_duration(ms - ms % unit)


def percent(part: int, whole: int) -> str:
    """It is 0% only for none and 100% only for all, so that one failure in a thousand still shows."""
    rounded = round(100 * part / whole) if whole else 0
    return "<1%" if part and not rounded else ">99%" if part < whole and rounded == 100 else f"{rounded}%"


def size(count: int) -> str:
    for unit, bytes_in_it in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= bytes_in_it:
            return f"{count / bytes_in_it:,.1f} {unit}"
    return f"{count} byte{'s' * (count != 1)}"
