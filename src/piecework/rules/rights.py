"""What a granted key may send. The rules themselves see only the account that it acts for.

What it takes from the wallet is held to its cap by `Market.require_funds`. What it pays out of escrow, for work that it
did not post, is held to it here.
"""

from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Any, Final

from piecework.protocol import instructions as i
from piecework.protocol.costs import cancel_pay
from piecework.protocol.delta import owned_key
from piecework.protocol.errors import Refused
from piecework.protocol.fields import Right
from piecework.protocol.keys import short
from piecework.protocol.records import TERMINAL, Job, KeyGrant, Schedule, Task
from piecework.protocol.transactions import Outcome
from piecework.rules import caps
from piecework.rules.market import Market

Apply = Callable[[Market, str, Iterable[Any], list[Outcome]], None]

_REVIEWING: Final = (i.ApproveResult, i.DisputeResult, i.CancelJob, i.CloseJob, i.CompleteTask, i.CloseTask)
_MANAGING: Final = (
    *(i.ExtendDeadline, i.RemoveSchedule, i.OpenBidding, i.CloseBidding, i.CancelBid),
    *(i.ResetAcceptingBidsToCreated, i.ResetFailedBidsToCreated),
)
_WORKING: Final = (i.ClaimJob, i.SubmitResult, i.FailJob, i.ReleaseJob, i.PlaceBid, i.WithdrawBid, i.UpdateWorker)
_STAKING: Final = (i.RegisterWorker, i.AddStake)
_CRANKING: Final = (i.ReclaimExpired, i.ExpireDispute, i.EndJob, i.FailedBids, i.MarkAsSubmitted, i.MarkAsFailed)

# A key needs one of these rights, or none if there are none. What is not here, only the account's own key may send.
_NEEDS: Final[dict[type, tuple[Right, ...]]] = {
    **dict.fromkeys((i.CreateJob, i.CreateTask, i.CreateSchedule, *_MANAGING), ("post",)),
    **dict.fromkeys((i.SetBlock, *_REVIEWING), ("post", "review")),
    **dict.fromkeys((*_WORKING, *_STAKING), ("work",)),
    i.ResolveDispute: ("rule",),
    **dict.fromkeys((*_CRANKING, i.Revoke, Outcome), ()),
}


def apply_granted(market: Market, grant: KeyGrant, rule: Apply, orders: list[Any], outcomes: list[Outcome]) -> None:
    """Carry out instructions of one type, as far as the grant allows."""
    declared = type(orders[0])
    try:
        _require_right(market, grant, declared)
    except Refused as refusal:
        outcomes += [Outcome.of(refusal)] * len(orders)
        return
    if declared is i.Revoke:
        for order in orders:
            if order.key == grant.key:
                rule(market, grant.account, [order], outcomes)
            else:
                outcomes.append(Outcome(code="not_allowed", message="a granted key can revoke only itself."))
    elif declared in _REVIEWING or declared in _MANAGING:
        for is_own, alike in groupby(orders, lambda order: not _is_anothers(market, grant, order)):
            if is_own:
                rule(market, grant.account, alike, outcomes)
            else:
                outcomes += [_on_anothers_work(market, grant, rule, order) for order in alike]
    else:
        rule(market, grant.account, orders, outcomes)


def _require_right(market: Market, grant: KeyGrant, declared: type[Any]) -> None:
    # The key may have revoked itself earlier in this transaction.
    market.account_of(grant.key)
    key, owner, needs = short(grant.key), market.who(grant.account), _NEEDS.get(declared)
    if needs is None:
        raise Refused("not_allowed", f"{key} is a granted key, and no grant allows {declared.op()}. Use {owner}'s own.")
    if needs and not any(right in grant.can for right in needs):
        raise Refused("not_allowed", f"key {key} has no right to {' or '.join(needs)}. Ask {owner} to grant it.")
    if declared in _STAKING and grant.cap is None and "post" not in grant.can:
        raise Refused(
            "not_allowed", f"key {key} works on the stake that is there. Ask {owner} to run: piecework stake add"
        )


def _named_by(market: Market, grant: KeyGrant, order: Any) -> Job | Task | Schedule | None:
    if isinstance(order, i.OnJob):
        job = market.jobs.get(order.job)
        return market.tasks[job.task] if job is not None and job.task else job
    if isinstance(order, i.OnTask):
        return market.tasks.get(order.task)
    return market.schedules.get(owned_key(grant.account, order.name))


def _is_anothers(market: Market, grant: KeyGrant, order: Any) -> bool:
    """Whether it names work that another key of the same account posted."""
    if isinstance(order, i.OnJob) and (job := market.jobs.get(order.job)) and job.task and job.state in TERMINAL:
        # The rule refuses it in any case. Whether its task is in memory must not decide with which code.
        return False
    work = _named_by(market, grant, order)
    return work is not None and work.creator == grant.account and work.posted_by != grant.key


def _on_anothers_work(market: Market, grant: KeyGrant, rule: Apply, order: Any) -> Outcome:
    try:
        if "review" not in grant.can:
            raise Refused(
                "not_allowed",
                f"key {short(grant.key)} did not post this, and has no right to review. "
                f"Ask {market.who(grant.account)} to grant it.",
            )
        caps.require_cap(market, payment := _payment(market, order), "paying for work that another key posted")
    except Refused as refusal:
        return Outcome.of(refusal)
    outcomes: list[Outcome] = []
    rule(market, grant.account, [order], outcomes)
    if outcomes[0].code is None:
        caps.charge(market, payment)
    return outcomes[0]


def _payment(market: Market, order: Any) -> int:
    """What the instruction would pay to workers."""
    if isinstance(order, i.CancelJob):
        job = market.jobs[order.job]
        return cancel_pay(job, market.queues[job.queue].terms) if order.running and job.state == "claimed" else 0
    if isinstance(order, i.CompleteTask):
        ids = market.tasks[order.task].jobs
    else:
        ids = (order.job,) if isinstance(order, i.ApproveResult) else ()
    return sum([job.reward for job in map(market.jobs.get, ids) if job is not None and job.state == "submitted"])
