"""History: what happened to each job and task, and every movement of money."""

from typing import Final, Literal, get_args

from msgspec import Struct

from piecework.protocol.fields import Address, Amount

Debit = Literal["burned", "sent", "withdrew", "staked", "posted", "disputed", "task_created", "bidding_opened"]
Credit = Literal[
    "minted",
    "received",
    "deposited",
    "unstaked",
    "cancelled",
    "expired",
    "paid",
    "fee",
    "crank_reward",
    "slash_award",
    "bond_award",
    "dispute_split",
    "closed",
    "escrow_returned",
    "task_closed",
]
Note = Literal[
    "claimed",
    "extended",
    "submitted",
    "gave_back",
    "timed_out",
    "slashed",
    "voted_for_worker",
    "voted_for_creator",
    "bid",
    "outbid",
    "bid_withdrawn",
    "bid_cancelled",
    "task_moved",
]

_DEBITS: Final = frozenset(get_args(Debit))
_CREDITS: Final = frozenset(get_args(Credit))


class Event(Struct, array_like=True, gc=False):
    """One thing that happened. `wallet` is the address's balance after a debit or a credit.

    `detail` is the other party of a transfer, the memo of a burn, the queue of a stake or a task's new state. It is
    "unstarted" for a job that was released, and "silent" for one whose heartbeats stopped. It is a schedule's name
    where its escrow moves, and "rejected" for a job that was given back for good.
    """

    what: Debit | Credit | Note
    address: Address
    job: int = 0
    amount: Amount = 0
    wallet: Amount = 0
    task: int = 0
    detail: str | None = None

    @property
    def wallet_change(self) -> int:
        if self.what in _DEBITS:
            return -self.amount
        return self.amount if self.what in _CREDITS else 0

    @property
    def moves_money(self) -> bool:
        """A slash leaves the wallet alone but takes from a stake. A bid only names an amount."""
        return bool(self.wallet_change or (self.what == "slashed" and self.amount))


class Moment(Struct):
    """The events of one log entry."""

    position: int
    time_ms: int
    events: list[Event]
