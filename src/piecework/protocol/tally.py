"""The figures of a report: what became of jobs, and of the money that they moved."""

from msgspec import Struct

from piecework.protocol.fields import Amount

# The queue, kind, creator and worker of the jobs that a tally is about. The worker is empty where there was none.
Group = tuple[str, str, str, str]


class Tally(Struct, array_like=True, gc=False):
    """Counts and sums, each at the time when it happened. An auction's jobs count from when its bidding closes.

    Creators `spent` what workers `earned` plus the operator's `fees`. Of what was `slashed` from stakes, in `slashes`
    times, creators got `compensation`, and the rest went to the crank or the operator. `bonds` went from creators
    that lost a dispute to their workers.
    """

    posted: int = 0
    completed: int = 0
    expired: int = 0
    cancelled: int = 0
    spent: Amount = 0
    earned: Amount = 0
    fees: Amount = 0
    slashes: int = 0
    slashed: Amount = 0
    compensation: Amount = 0
    bonds: Amount = 0
