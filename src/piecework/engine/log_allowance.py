"""How much each member may add to the log, which is kept for good.

A transaction that is answered has to be logged, even if it achieved nothing, or it could still commit later. So the
only way to keep it off the disk is to answer `busy` before any rule has run. That is the engine's choice and no rule of
the market: nothing here is stored or audited, and a new writer starts everyone afresh.
"""

import logging
from bisect import bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import groupby
from math import ceil
from operator import attrgetter
from typing import Any, Final

from piecework.engine.access import member_of
from piecework.engine.requests import STRANGERS, Request
from piecework.engine.settling import SETTLES, is_settling, is_taking_money_out
from piecework.protocol import instructions as i
from piecework.protocol.errors import Refused
from piecework.protocol.limits import MIB, MINUTE, SECOND
from piecework.protocol.transactions import DONE, Outcome
from piecework.protocol.units import show_duration
from piecework.rules.market import Market
from piecework.store.encoding import compress, encode

log = logging.getLogger("piecework.allowance")

BURST_BYTES: Final = 8 * MIB
REFILL_BYTES_PER_S: Final = 2048
# More than either side logs for a job, or for a task, when each step is a transaction of its own.
BYTES_PER_RESULT: Final = 4096
# A large batch is posted long before it earns anything, so a creator may borrow this for each unclosed job or task:
# enough to post it about ten times. Closing ends the loan and leaves the debt, so a loop of posts gains nothing.
LOAN_BYTES_PER_JOB: Final = 1024
# A bid, or an instruction that settles a job, with a transaction to itself.
_LONE_INSTRUCTION_BYTES: Final = 1024
_RESERVE_BYTES: Final = 64 * 1024
_RESERVE_BYTES_PER_S: Final = 128
# What the database keeps besides the message and the outcomes: a signature, hashes and index rows, and the history.
TRANSACTION_BYTES: Final = 320
_EVENT_BYTES: Final = 12
_QUIET_MS: Final = 10 * MINUTE

_job, _task = attrgetter("job"), attrgetter("task")


@dataclass(slots=True)
class Budget:
    """Bytes that can be spent, and that come back at a steady rate. Overspending leaves a debt to work off."""

    most: int
    per_s: int
    # What may be spent beyond `most` for now. It is spent first and paid back last, so that when it is withdrawn, the
    # debt blocks nothing but further loans.
    loan: int = 0
    _borrowed: float = 0
    _spent: float = 0
    _at_ms: int = 0

    @property
    def owed(self) -> float:
        return self._spent + self._borrowed

    def left(self, now_ms: int) -> float:
        """Call this before `spend`, since it also credits the time that has passed."""
        if now_ms > self._at_ms:
            self.earn((now_ms - self._at_ms) * self.per_s / SECOND)
        self._at_ms = now_ms
        return self.most - self._spent + max(0, self.loan - self._borrowed)

    def spend(self, size: int) -> None:
        borrowed = min(size, max(0, self.loan - self._borrowed))
        self._borrowed += borrowed
        self._spent += size - borrowed

    def earn(self, size: float) -> None:
        repaid = min(size, self._spent)
        self._spent -= repaid
        self._borrowed = max(0, self._borrowed - (size - repaid))


def _reserves() -> defaultdict[str, Budget]:
    return defaultdict(lambda: Budget(_RESERVE_BYTES, _RESERVE_BYTES_PER_S))


class LogAllowance:
    """Charges every logged transaction to its party, and turns away a party that has spent its allowance.

    Time refills an allowance slowly, and delivered results quickly. Two small reserves let a party that has spent it
    settle its jobs and take its money out.
    """

    def __init__(self, market: Market) -> None:
        self._market = market
        self._unlimited = (market.genesis.operator, market.genesis.node)
        self._budgets = defaultdict[str, Budget](lambda: Budget(BURST_BYTES, REFILL_BYTES_PER_S))
        self._for_settling, self._for_money_out = _reserves(), _reserves()
        # The party of the latest transaction, and the reserve on which it was admitted, if it needed one.
        self._party = STRANGERS
        self._reserve: Budget | None = None
        # A bidder that is always undercut earns nothing, so each round of bidding brings every other member some bytes
        # that only bids can use. These are the total so far, and how much of it each party no longer has.
        self._bid_bytes = 0
        self._bid_bytes_gone = Counter[str]()
        # Jobs and tasks up to these ids are older than this writer, so they bring a loan only once they are named.
        self._last_old = {_job: market.totals.last_job, _task: market.totals.last_task}
        # Which of them have been posted again, as one bit for each, so that a million take little memory.
        self._posted_again = {_job: Counter[int](), _task: Counter[int]()}
        self._warn_at_ms: dict[str, int] = {}
        # By party, for the operator.
        self.logged_bytes = Counter[str]()
        self.turned_away = Counter[str]()

    def admits(self, request: Request) -> bool:
        """Call this before the rules run, with the records that the transaction names loaded."""
        party = self._party = member_of(self._market, request.message.signer)
        self._reserve = None
        if self._budgets[party].left(self._market.now_ms) > 0 or party in self._unlimited or request.is_relayed:
            return True
        if self._only_revokes(request):
            # Or a stolen key could spend the account's allowance, and so keep itself from being revoked.
            return True
        self._reserve = self._reserve_for(request)
        return self._reserve is not None and self._reserve.left(self._market.now_ms) > 0

    def _only_revokes(self, request: Request) -> bool:
        """Whether each instruction ends another of the party's grants, which can happen only once for each."""
        grants, signer = self._market.grants, request.message.signer
        keys = {order.key for order in request.orders if isinstance(order, i.Revoke)}
        is_unpadded = len(request.envelope.message) <= _LONE_INSTRUCTION_BYTES * len(keys)
        return (
            is_unpadded
            and len(keys) == len(request.orders)
            and (signer not in grants or keys == {signer})
            and all((grant := grants.get(key)) and grant.account == self._party and not grant.revoked for key in keys)
        )

    def _reserve_for(self, request: Request) -> Budget | None:
        # These go by key, so that a stolen one cannot use up its owner's. A key that is no member can still have a
        # wallet, from cranking.
        signer = request.message.signer
        account = self._party or signer
        if is_settling(self._market, request):
            return self._for_settling[signer]
        has_wallet = account in self._market.accounts and signer not in self._market.grants
        return self._for_money_out[signer] if has_wallet and is_taking_money_out(request) else None

    def turn_away(self, request: Request) -> Refused:
        """Count and report a transaction that is not admitted, and return its answer."""
        party, now_ms = self._party, self._market.now_ms
        self.turned_away[party] += 1
        who = "keys that are not members have" if party == STRANGERS else f"{party} has"
        if now_ms >= self._warn_at_ms.get(party, 0):
            self._warn_at_ms[party] = now_ms + _QUIET_MS
            fields = {"event": "allowance_spent", "address": party, "logged_bytes": self.logged_bytes[party]}
            log.warning("%s logged too much that led to no result, and will be slowed down", who, extra=fields)
        wait = show_duration(max(1, ceil(-self._budgets[party].left(now_ms) / REFILL_BYTES_PER_S)) * SECOND)
        return Refused(
            "busy",
            f"{who} logged too much that led to no result, such as refused instructions or cancelled jobs. Send this "
            f"again in {wait}. Results, reviews, cancellations and withdrawals are still taken if they come alone.",
        )

    def charge(self, request: Request, outcomes: list[Outcome]) -> None:
        """Call this for an admitted transaction that is logged, straight after the rules have run."""
        party, budget = self._party, self._budgets[self._party]
        size = _stored_size(request, outcomes, budget)
        self.logged_bytes[party] += size
        settled = unclosed = end = 0
        for declared, orders in request.groups:
            start, end = end, end + len(orders)
            answers = outcomes[start:end]
            if declared in SETTLES:
                accepted = _accepted(orders, answers)
                settled += len(accepted)
                unclosed += self._note_settled(party, declared, accepted)
            elif declared is i.CreateJob or declared is i.CreateTask:
                unclosed += self._count_posted(_job if declared is i.CreateJob else _task, answers)
            elif declared is i.OpenBidding:
                opened = len(_accepted(orders, answers)) * _LONE_INSTRUCTION_BYTES
                self._bid_bytes += opened
                self._bid_bytes_gone[party] += opened
            elif declared is i.PlaceBid:
                size -= self._take_bid_bytes(party, min(size, len(orders) * _LONE_INSTRUCTION_BYTES))

        budget.loan = max(0, budget.loan + unclosed * LOAN_BYTES_PER_JOB)
        budget.spend(size)
        if self._reserve is not None:
            # A job can be settled only so often, so what succeeds need not be rationed.
            self._reserve.spend(max(0, size - settled * _LONE_INSTRUCTION_BYTES))

    def _note_settled(self, party: str, declared: type, orders: list[Any]) -> int:
        """Credit any results. Returns the change in the number of jobs and tasks that `party` may borrow against."""
        id_of = _job if issubclass(declared, i.OnJob) else _task
        ids = sorted([order.job for order in orders] if id_of is _job else [order.task for order in orders])
        if declared is i.SubmitResult:
            self._budgets[party].earn(len(ids) * BYTES_PER_RESULT)
            for creator, results in groupby(
                [job.creator for job in map(self._market.jobs.get, ids) if job is not None]
            ):
                self._budgets[creator].earn(len(list(results)) * BYTES_PER_RESULT)
        old = bisect_right(ids, self._last_old[id_of])
        closed = len(ids) - old if declared is i.CloseJob or declared is i.CloseTask else 0
        return old - closed

    def _count_posted(self, id_of: "attrgetter[Any]", answers: list[Outcome]) -> int:
        """How many jobs, or tasks, are new, or are old ones that their creator names for the first time."""
        count = [answer.code for answer in answers].count(None)
        last_old, bits = self._last_old[id_of], self._posted_again[id_of]
        for id in [id_of(answer) for answer in answers if answer.existing]:
            block, bit = id >> 10, 1 << (id & 1023)
            if id > last_old or bits[block] & bit:
                count -= 1
            else:
                bits[block] |= bit
        return count

    def _take_bid_bytes(self, party: str, wanted: int) -> int:
        gone = max(self._bid_bytes_gone[party], self._bid_bytes - BURST_BYTES)
        taken = min(wanted, self._bid_bytes - gone)
        self._bid_bytes_gone[party] = gone + taken
        return taken


def _accepted(orders: list[Any], answers: list[Outcome]) -> list[Any]:
    if answers.count(DONE) == len(answers):
        return orders
    return [order for order, answer in zip(orders, answers, strict=True) if answer.code is None]


def _stored_size(request: Request, outcomes: list[Outcome], budget: Budget) -> int:
    """An estimate, since the log compresses whole entries. Attachments are left out: they go when their job does."""
    claimed = sum([len(outcome.jobs) for outcome in outcomes if outcome.jobs])
    message, answers = request.envelope.message, encode(outcomes)
    # Compressing takes time, and a charge that is too high does no harm while most of the allowance is there.
    if budget.owed + len(message) + len(answers) > budget.most // 4:
        message, answers = compress(message), compress(answers)
    return TRANSACTION_BYTES + len(message) + len(answers) + _EVENT_BYTES * (len(outcomes) + claimed)
