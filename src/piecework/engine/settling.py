"""Telling, before any rule has run, whether a transaction only winds up what its signer has under way."""

from typing import Any, Final

from piecework.engine.requests import Request
from piecework.protocol import instructions as i
from piecework.protocol.records import CLOSABLE, TERMINAL
from piecework.rules.market import Market

# The instructions that bring a job or a task nearer to its end, each with the states in which it can.
SETTLES: Final[dict[type, tuple[str, ...]]] = {
    i.SubmitResult: ("claimed",),
    i.FailJob: ("claimed",),
    i.ReleaseJob: ("claimed",),
    i.CancelJob: ("open", "claimed"),
    i.ApproveResult: ("submitted",),
    i.DisputeResult: ("submitted",),
    i.ResolveDispute: ("disputed",),
    i.CloseJob: TERMINAL,
    i.WithdrawBid: ("accepting_bids",),
    i.CloseBidding: ("accepting_bids",),
    i.CancelBid: ("accepting_bids",),
    i.MarkAsSubmitted: ("bidding_closed",),
    i.MarkAsFailed: ("bidding_closed", "submitted"),
    i.CompleteTask: ("submitted",),
    i.CloseTask: CLOSABLE,
}
# A worker's claims travel with its results, and a creator's blocks with its disputes. Once signed, they cannot part.
_ALONGSIDE: Final = (i.ClaimJob, i.UpdateWorker, i.SetBlock)
_MOST_ALONGSIDE: Final = 3
_MONEY_OUT: Final = (i.Withdraw, i.Burn, i.Transfer, i.WithdrawStake, i.DeregisterWorker)
_MOST_MONEY_OUT: Final = 4
# Enough for an instruction and for a claim with 100 long kinds and full lists to avoid, but not for much padding.
_INSTRUCTION_BYTES: Final = 512
_CLAIM_BYTES: Final = 24 * 1024


def is_taking_money_out(request: Request) -> bool:
    orders = request.orders
    return len(orders) <= _MOST_MONEY_OUT and all(type(one) in _MONEY_OUT for one in orders) and _is_unpadded(request)


def is_settling(market: Market, request: Request) -> bool:
    """Whether it starts nothing new but a worker's claims, and about half of it or more looks set to succeed."""
    if not all(declared in SETTLES or declared in _ALONGSIDE for declared, _ in request.groups):
        return False
    likely = {
        (declared, subject)
        for declared, group in request.groups
        if declared in SETTLES
        for order in group
        if (subject := _subject_if_likely(market, request.message.signer, order))
    }
    return bool(likely) and len(request.orders) <= 2 * len(likely) + _MOST_ALONGSIDE and _is_unpadded(request)


def _subject_if_likely(market: Market, signer: str, order: Any) -> int | None:
    """The id of the job or the task, if it is in the right state and the signer has the right part in it."""
    subject: Any = market.jobs.get(order.job) if isinstance(order, i.OnJob) else market.tasks.get(order.task)
    if subject is None or subject.state not in SETTLES[type(order)]:
        return None
    match order:
        case i.SubmitResult() | i.FailJob() | i.ReleaseJob():
            signers = [subject.worker]
        case i.ResolveDispute():
            signers = list(market.queues[subject.queue].terms.arbiters)
        case i.WithdrawBid():
            signers = [bid.worker for bid in subject.bids]
        case _:
            signers = [subject.creator]
    return subject.id if signer in signers else None


def _is_unpadded(request: Request) -> bool:
    most = sum(_CLAIM_BYTES if isinstance(order, i.ClaimJob) else _INSTRUCTION_BYTES for order in request.orders)
    return len(request.envelope.message) <= most + _INSTRUCTION_BYTES
