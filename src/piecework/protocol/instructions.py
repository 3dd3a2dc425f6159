"""Every instruction, declared once. Validation, the API's schema and the reference page follow from these."""

import re
from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct

from piecework.protocol.fields import (
    Address,
    Amount,
    BasisPoints,
    Count,
    Duration,
    Hash,
    IdempotencyKey,
    KeyRole,
    MemberName,
    Name,
    Needs,
    Offers,
    Payment,
    QueueName,
    Right,
    Sealed,
    Slots,
)
from piecework.protocol.keys import public_key
from piecework.protocol.limits import (
    DAY,
    DEFAULT_HEARTBEAT_MS,
    MAX_AFTER,
    MAX_AVOIDED,
    MAX_CLAIM,
    MAX_DURATION_MS,
    MAX_KEY_CHARS,
    MAX_KINDS,
    MAX_NAMED,
    MAX_RETRY_AFTER_MS,
    MAX_SEATS,
    MINUTE,
    SECOND,
)

Timeout = Annotated[int, Meta(ge=1, le=MAX_DURATION_MS)]
Seats = Annotated[int, Meta(ge=1, le=MAX_SEATS)]
Memo = Annotated[str, Meta(max_length=MAX_KEY_CHARS)]
Named = Annotated[tuple[Address, ...], Meta(min_length=1, max_length=MAX_NAMED)]
Excluded = Annotated[tuple[Address, ...], Meta(max_length=MAX_NAMED)]
Retries = Annotated[int, Meta(ge=0, le=100)]
Priority = Annotated[int, Meta(ge=0, le=255)]
SchemaText = Annotated[str, Meta(max_length=8000)]
HashField = Literal["payload_hash", "hash", "reason_hash"]


def _op_name(class_name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", class_name).lower()


class Instruction(
    Struct, tag_field="op", tag=_op_name, forbid_unknown_fields=True, omit_defaults=True, frozen=True, gc=False
):
    """One order to the market, which is carried out whole or refused."""

    # The field whose hash must come with its attachment.
    attaches: ClassVar[HashField | None] = None

    @classmethod
    def op(cls) -> str:
        return str(cls.__struct_config__.tag)


class OnJob(Instruction, frozen=True):
    job: Count


class OnTask(Instruction, frozen=True):
    task: Count


class OnQueue(Instruction, frozen=True):
    queue: QueueName


class ToAddress(Instruction, frozen=True):
    to: Address

    def __post_init__(self) -> None:
        public_key(self.to)


# Money


class Mint(ToAddress, frozen=True):
    """The operator makes new credit, and `to` a member. Refused in a market backed by a chain."""

    amount: Payment


class Burn(Instruction, frozen=True):
    """A holder destroys its own credit, for a cash-out made elsewhere. Refused in a market backed by a chain."""

    amount: Payment
    memo: Memo | None = None


class Transfer(ToAddress, frozen=True):
    """A holder pays a member."""

    amount: Payment


class CreditDeposit(ToAddress, frozen=True):
    """The node credits what `to` has deposited on the chain. `total` is the sum of all its deposits."""

    total: Payment


class Withdraw(Instruction, frozen=True):
    """A holder moves tokens from its wallet to what it may collect from the chain's vault."""

    amount: Payment


class MarkRoot(Instruction, frozen=True):
    """The node marks this entry as one whose balances it will propose to the chain's vault."""


# Keys and members


class OnKey(Instruction, frozen=True):
    key: Address

    def __post_init__(self) -> None:
        public_key(self.key)


class Grant(OnKey, frozen=True):
    """A member lets a key act for its account, or changes what it may do. No rule reads `secret`."""

    can: Annotated[tuple[Right, ...], Meta(min_length=1, max_length=5)]
    cap: Amount | None = None
    per_ms: Annotated[int, Meta(ge=1, le=366 * DAY)] | None = None
    expires_ms: Count | None = None
    secret: Sealed | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.per_ms is not None and self.cap is None:
            raise ValueError("a period needs a cap")


class Revoke(OnKey, frozen=True):
    """The account, or the key itself, ends a grant and the schedules that were made under it."""


class RotateKey(OnKey, frozen=True):
    """The operator replaces its own key or the node's. The account stays, and only the new key acts for it."""

    role: KeyRole


class NameMember(Instruction, frozen=True):
    """The operator gives a member a name, or takes it away."""

    member: Address
    name: MemberName | None


class RemoveMember(Instruction, frozen=True):
    """The operator stops a member from posting, working and granting. It can still finish, and take its money out."""

    member: Address


class PublishKind(Instruction, frozen=True):
    """A member describes a kind of work, in place of what it said before. All of it is text, and none is ever run."""

    kind: Name
    description: Annotated[str, Meta(max_length=2000)] = ""
    payload_schema: SchemaText | None = None
    result_schema: SchemaText | None = None
    example: Annotated[str, Meta(max_length=4000)] | None = None
    link: Annotated[str, Meta(max_length=500, pattern=r"^https?://[!-~]+$(?!\n)")] | None = None


class UnpublishKind(Instruction, frozen=True):
    """A member deletes its description of a kind."""

    kind: Name


# The market and its queues


class Resume(Instruction, frozen=True):
    """The node moves every deadline and window later, by the length of an outage."""

    down_ms: Annotated[int, Meta(ge=1)]


class CreateQueue(Instruction, frozen=True):
    """The operator opens a queue. Its terms never change."""

    queue: Name
    arbiters: Annotated[tuple[Address, ...], Meta(min_length=1, max_length=11)]
    arbiter_threshold: Count | None = None
    min_stake: Amount | None = None
    slash_rate_bps: BasisPoints = 1000
    slash_cap_bps: Count | None = 100_000
    crank_reward_bps: BasisPoints = 2000
    fail_slash_bps: BasisPoints = 0
    dispute_bond_bps: BasisPoints = 10_000
    fee_bps: BasisPoints = 0
    job_rent: Amount | None = None
    min_timeout_ms: Timeout = 10 * SECOND
    review_ms: Duration = DAY
    arbitration_ms: Duration = 7 * DAY
    retry_backoff_ms: Duration = SECOND
    invite_only: bool = False
    fair_share: bool = True
    lapse_cap_bps: Count | None = 100_000
    others_first: bool = True
    cancel_pay_bps: BasisPoints = 5000
    invite_creators: bool = True
    close_after_ms: Annotated[int, Meta(ge=1, le=3660 * DAY)] | None = None

    def __post_init__(self) -> None:
        if len({public_key(arbiter) for arbiter in self.arbiters}) != len(self.arbiters):
            raise ValueError("the arbiters must be distinct")
        panel = len(self.arbiters)
        if self.arbiter_threshold is not None and not panel // 2 < self.arbiter_threshold <= panel:
            raise ValueError(f"arbiter_threshold must be {panel // 2 + 1} to {panel}: more than half of the arbiters")


class PauseQueue(OnQueue, frozen=True):
    """The operator stops, or allows again, new jobs, claims, tasks and bids."""

    paused: bool


class SetAccess(OnQueue, frozen=True):
    """The operator lets a worker register, claim and bid, or stops it. With `posting`, it is stopped from posting too.

    Allowing it also makes it a member, even if it was removed.
    """

    worker: Address
    allowed: bool
    posting: bool = True

    def __post_init__(self) -> None:
        public_key(self.worker)


# Workers


class RegisterWorker(OnQueue, frozen=True):
    """A member stakes in a queue, to work there."""

    stake: Amount
    max_active: Slots = 1


class UpdateWorker(OnQueue, frozen=True):
    """A worker sets how many jobs it may hold. With `only_raise`, a higher limit stays."""

    max_active: Slots
    only_raise: bool = False


class AddStake(OnQueue, frozen=True):
    """A worker moves money from its wallet to its stake."""

    amount: Payment


class WithdrawStake(OnQueue, frozen=True):
    """A worker takes back stake that no unsettled job needs."""

    amount: Payment


class DeregisterWorker(OnQueue, frozen=True):
    """A worker with no unsettled job takes back its whole stake."""


# Jobs


class CreateJob(OnQueue, frozen=True):
    """A member escrows a reward and the rent for a new job."""

    attaches = "payload_hash"

    kind: Name
    reward: Payment
    timeout_ms: Timeout = 5 * MINUTE
    max_retries: Retries = 3
    priority: Priority = 0
    not_before: Count = 0
    review_ms: Duration | None = None
    idempotency_key: IdempotencyKey | None = None
    payload_hash: Hash | None = None
    workers: Named | None = None
    exclude: Excluded = ()
    newcomer_limit: Slots | None = None
    heartbeat_ms: Duration = DEFAULT_HEARTBEAT_MS
    needs: Needs | None = None
    after: Annotated[tuple[Count, ...], Meta(max_length=MAX_AFTER)] = ()


class SetBlock(Instruction, frozen=True):
    """A creator keeps a member from all its jobs and auctions, or lets it back. Work that it holds can finish."""

    worker: Address
    blocked: bool


class CancelJob(OnJob, frozen=True):
    """The creator takes back an open job's reward. With `running`, it also ends a claim, and pays a share for it."""

    running: bool = False


class ClaimJob(Instruction, frozen=True):
    """A worker takes one `job`, or the best that fit in a `queue`. `holder` says which of its processes did.

    With `heartbeats`, that process promises to send them while it holds the job.
    """

    job: Count | None = None
    queue: QueueName | None = None
    kinds: Annotated[tuple[Name, ...], Meta(max_length=MAX_KINDS)] | None = None
    min_reward: Amount = 0
    limit: Annotated[int, Meta(ge=1, le=MAX_CLAIM)] = 1
    holder: Name | None = None
    avoid: Annotated[tuple[Address, ...], Meta(max_length=MAX_AVOIDED)] = ()
    avoid_kinds: Annotated[tuple[tuple[Address, Name], ...], Meta(max_length=MAX_AVOIDED)] = ()
    heartbeats: bool = False
    offers: Offers | None = None

    def __post_init__(self) -> None:
        if (self.job is None) == (self.queue is None):
            raise ValueError("give either job or queue")
        if self.job is not None and (self.kinds is not None or self.min_reward or self.limit != 1):
            raise ValueError("kinds, min_reward and limit go with queue, not with job")


class ExtendDeadline(OnJob, frozen=True):
    """The creator gives the worker more time."""

    by_ms: Timeout


class SubmitResult(OnJob, frozen=True):
    """The worker delivers, which starts the review."""

    attaches = "hash"

    hash: Hash
    attempt: Count | None = None


class FailJob(OnJob, frozen=True):
    """The worker gives the job back before its deadline.

    With `final` it rejects the job as one that can never succeed, and with `retry_after_ms` it asks for a wait.
    """

    attaches = "reason_hash"

    attempt: Count | None = None
    reason_hash: Hash | None = None
    final: bool = False
    retry_after_ms: Annotated[int, Meta(ge=0, le=MAX_RETRY_AFTER_MS)] | None = None


class EndJob(OnJob, frozen=True):
    """Anyone ends an open job that was rejected and that nobody else took, or that comes after one that failed."""


class ReleaseJob(OnJob, frozen=True):
    """The worker, or the node for a worker that sends heartbeats, returns a job that was never started."""

    attempt: Count | None = None
    holder: Name | None = None


class ReclaimSilent(OnJob, frozen=True):
    """The node slashes a worker whose promised heartbeats have stopped, as for a missed deadline."""


class ReclaimExpired(OnJob, frozen=True):
    """Anyone slashes a worker that missed its deadline, for a share of the slash."""


class ApproveResult(OnJob, frozen=True):
    """The creator, or anyone once the review has passed, pays the worker."""


class DisputeResult(OnJob, frozen=True):
    """The creator puts up the bond and sends the result to the arbiters."""

    attaches = "reason_hash"

    reason_hash: Hash | None = None


class ResolveDispute(OnJob, frozen=True):
    """An arbiter votes."""

    worker_wins: bool


class ExpireDispute(OnJob, frozen=True):
    """Anyone splits the reward of a dispute that the arbiters did not decide in time."""


class CloseJob(OnJob, frozen=True):
    """The creator, or anyone after `close_ms`, deletes a finished job. Its rent goes back to the creator."""


# Schedules


class CreateSchedule(OnQueue, frozen=True):
    """A member escrows a budget, from which the node posts a job at each tick. No rule reads `cron` or `tz`."""

    attaches = "payload_hash"

    name: Name
    kind: Name
    reward: Payment
    budget: Payment
    cron: Annotated[str, Meta(min_length=1, max_length=MAX_KEY_CHARS)]
    tz: Annotated[str, Meta(min_length=1, max_length=64)] = "UTC"
    payload_hash: Hash | None = None
    timeout_ms: Timeout = 5 * MINUTE
    max_retries: Retries = 3
    priority: Priority = 0
    review_ms: Duration | None = None
    workers: Named | None = None
    exclude: Excluded = ()
    newcomer_limit: Slots | None = None
    heartbeat_ms: Duration = DEFAULT_HEARTBEAT_MS
    needs: Needs | None = None

    def __post_init__(self) -> None:
        if self.budget < self.reward:
            raise ValueError("the budget must cover at least one reward")


class RemoveSchedule(Instruction, frozen=True):
    """The creator deletes a schedule, and takes back what is left of its escrow. The jobs that it posted go on."""

    name: Name


class FireSchedule(Instruction, frozen=True):
    """The node posts a schedule's job, for a tick that is later than the last and not in the future."""

    creator: Address
    name: Name
    tick_ms: Count


# Bidding tasks


class CreateTask(OnQueue, frozen=True):
    """A member pays the rent for a new task."""

    attaches = "payload_hash"

    kind: Name
    price: Payment
    seats: Seats = MAX_SEATS
    min_results: Seats = 1
    timeout_ms: Timeout = 5 * MINUTE
    bidding_ms: Annotated[int, Meta(ge=1, le=DAY)] = 10 * SECOND
    idempotency_key: IdempotencyKey | None = None
    payload_hash: Hash | None = None
    workers: Named | None = None
    exclude: Excluded = ()
    heartbeat_ms: Duration = DEFAULT_HEARTBEAT_MS
    needs: Needs | None = None

    def __post_init__(self) -> None:
        if self.min_results > self.seats:
            raise ValueError(f"{self.min_results} results cannot come from {self.seats} seats")


class OpenBidding(OnTask, frozen=True):
    """The creator escrows the price of every seat and starts a round."""

    price: Payment | None = None
    seats: Seats | None = None


class PlaceBid(OnTask, frozen=True):
    """A worker takes a seat, or lowers its own bid. `holder`, `heartbeats` and `offers` are as in a claim."""

    price: Payment
    holder: Name | None = None
    heartbeats: bool = False
    offers: Offers | None = None


class WithdrawBid(OnTask, frozen=True):
    """A bidder frees its seat."""


class CloseBidding(OnTask, frozen=True):
    """The creator, or anyone once the window has passed, gives every seated bidder its job."""


class FailedBids(OnTask, frozen=True):
    """Anyone cancels a task whose window has passed with too few bids."""


class CancelBid(OnTask, frozen=True):
    """The creator cancels a task that is taking bids."""


class ResetAcceptingBidsToCreated(OnTask, frozen=True):
    """The creator stops a round, to open another."""


class MarkAsSubmitted(OnTask, frozen=True):
    """Anyone moves on a task whose work is over and that has enough results."""


class MarkAsFailed(OnTask, frozen=True):
    """Anyone fails a task whose work is over and that has too few results."""


class CompleteTask(OnTask, frozen=True):
    """The creator, or anyone once no result awaits review, approves the results and ends the task."""


class ResetFailedBidsToCreated(OnTask, frozen=True):
    """The creator readies a failed or cancelled task for another round."""


class CloseTask(OnTask, frozen=True):
    """The creator, or anyone after `close_ms`, deletes a task and its jobs. Their rents go back to the creator."""


def _leaves(base: type[Instruction]) -> list[type[Instruction]]:
    return [leaf for child in base.__subclasses__() for leaf in _leaves(child) or [child]]


INSTRUCTIONS = {instruction.op(): instruction for instruction in _leaves(Instruction)}
