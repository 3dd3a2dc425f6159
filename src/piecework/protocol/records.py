"""What the market remembers.

Records are stored and sent as arrays, so a new field goes at the end, with a default. A `due_ms` is on the market's
clock less its outages: the real deadline is `due_ms + outage_ms`, which lets one number move every deadline.
"""

from typing import Final, Literal

from msgspec import Struct

from piecework.protocol.fields import Address, Amount, Hash, KeyRole, Right, Sealed
from piecework.protocol.instructions import ClaimJob, CreateJob
from piecework.protocol.units import Token

JobState = Literal["open", "claimed", "submitted", "disputed", "completed", "expired", "cancelled"]
TaskState = Literal["created", "accepting_bids", "bidding_closed", "submitted", "completed", "failed", "cancelled"]
Setback = Literal["failed", "rejected", "timed_out", "silent", "released"]

LIVE: Final[tuple[JobState, ...]] = ("open", "claimed", "submitted", "disputed")
TERMINAL: Final[tuple[JobState, ...]] = ("completed", "expired", "cancelled")
CLOSABLE: Final[tuple[TaskState, ...]] = ("created", "completed", "failed", "cancelled")


class Genesis(Struct, frozen=True):
    """What a market is, for good. `vault` is the address of the chain's vault that backs it, if one does."""

    id: str
    operator: Address
    node: Address
    token: Token
    started_ms: int
    vault: Address | None = None


class Rotation(Struct, array_like=True, frozen=True, gc=False):
    """From `time_ms` on, `key` alone signs for the account that the genesis names in this role."""

    role: KeyRole
    key: Address
    time_ms: int


class Totals(Struct, array_like=True, gc=False):
    """The counters of a whole market."""

    resumed_ms: int
    outage_ms: int = 0
    supply: Amount = 0
    last_job: int = 0
    last_task: int = 0
    marks: int = 0
    credited: Amount = 0
    rotations: tuple[Rotation, ...] = ()
    last_schedule: int = 0

    def present_key(self, genesis: Genesis, role: KeyRole) -> str:
        first: str = getattr(genesis, role)
        return next((one.key for one in reversed(self.rotations) if one.role == role), first)


class Account(Struct, array_like=True, gc=False):
    """A wallet, and its owner's record as a creator. `escrowed` is its rewards, rents, bonds and other escrow.

    A dispute has lapsed if it ended with no ruling.
    """

    address: Address
    member: bool = False
    wallet: Amount = 0
    escrowed: Amount = 0
    unreviewed: int = 0
    disputes_won: int = 0
    disputes_lost: int = 0
    credited: Amount = 0
    withdrawn: Amount = 0
    disputes_open: int = 0
    disputes_lapsed: int = 0
    name: str | None = None
    removed: bool = False


class KeyGrant(Struct, array_like=True, gc=False):
    """What a key may do for an account. `spent` counts against `cap`, in the period that began at `period_ms`."""

    key: Address
    account: Address
    can: tuple[Right, ...]
    cap: Amount | None = None
    per_ms: int | None = None
    expires_ms: int | None = None
    spent: Amount = 0
    period_ms: int = 0
    secret: Sealed | None = None
    revoked: bool = False

    @property
    def owner(self) -> str:
        return self.account

    def is_live(self, now_ms: int) -> bool:
        return not self.revoked and (self.expires_ms is None or now_ms <= self.expires_ms)

    def period_at(self, now_ms: int) -> int:
        """When the present period began."""
        if self.per_ms is None or now_ms < self.period_ms:
            return self.period_ms
        return now_ms - (now_ms - self.period_ms) % self.per_ms

    def spent_at(self, now_ms: int) -> int:
        return self.spent if self.period_at(now_ms) == self.period_ms else 0

    def left_at(self, now_ms: int) -> int | None:
        """What it may still spend, or None for no limit."""
        return None if self.cap is None else max(0, self.cap - self.spent_at(now_ms))


class PublishedKind(Struct, array_like=True, frozen=True, gc=False):
    """One member's description of a kind. It is that member's word, and only text."""

    publisher: Address
    kind: str
    description: str
    payload_schema: str | None
    result_schema: str | None
    example: str | None
    link: str | None
    published_ms: int

    @property
    def owner(self) -> str:
        return self.publisher


class Schedule(Struct, array_like=True, gc=False):
    """Posts `job` at each tick. `escrow` is `left` of the budget, a rent for each job that this pays for, and its own.

    `last_tick_ms` starts as the time when it was made.
    """

    id: int
    creator: Address
    name: str
    cron: str
    tz: str
    job: CreateJob
    budget: Amount
    left: Amount
    escrow: Amount
    last_tick_ms: int
    posted_by: Address | None = None
    fired: int = 0
    last_job: int = 0

    @property
    def owner(self) -> str:
        return self.creator


class Terms(Struct, array_like=True, frozen=True):
    """What a queue promises and asks."""

    arbiters: tuple[Address, ...]
    arbiter_threshold: int
    min_stake: Amount
    slash_rate_bps: int
    slash_cap_bps: int | None
    crank_reward_bps: int
    fail_slash_bps: int
    dispute_bond_bps: int
    fee_bps: int
    job_rent: Amount
    min_timeout_ms: int
    review_ms: int
    arbitration_ms: int
    retry_backoff_ms: int
    invite_only: bool
    # These defaults are the terms of a queue that was made under version 1 of the rules.
    fair_share: bool = False
    lapse_cap_bps: int | None = None
    others_first: bool = False
    cancel_pay_bps: int = 10_000
    invite_creators: bool = False
    close_after_ms: int | None = None


class Queue(Struct, array_like=True, gc=False):
    """A queue, its vault, its unclosed jobs and tasks by state, and running totals since it was made.

    `closed_jobs` and `closed_tasks` count the rest, by the state in which they were closed.
    """

    name: str
    terms: Terms
    jobs: dict[JobState, int]
    tasks: dict[TaskState, int]
    paused: bool = False
    vault: Amount = 0
    stakes: Amount = 0
    bonds: Amount = 0
    bidding: Amount = 0
    claims: int = 0
    waited_ms: int = 0
    payments: int = 0
    paid: Amount = 0
    slashes: int = 0
    slashed: Amount = 0
    disputes_open: int = 0
    disputes_lapsed: int = 0
    disputes_ruled: int = 0
    scheduled: Amount = 0
    closed_jobs: dict[JobState, int] = {}
    closed_tasks: dict[TaskState, int] = {}

    @property
    def rents(self) -> int:
        """The rent of every job and task, the jobs of standing bids included."""
        return self.terms.job_rent * (sum(self.jobs.values()) + sum(self.tasks.values()))


class Worker(Struct, array_like=True, gc=False):
    """An account's stake, load and record in one queue. `allowed` is None until the operator has said.

    `lapse_pay` is what counts against the queue's `lapse_cap_bps`. `barred` says that it may not post here, and
    `removed` is a copy of its account's.
    """

    queue: str
    address: Address
    allowed: bool | None = None
    registered: bool = False
    stake: Amount = 0
    max_active: int = 1
    active: int = 0
    active_slash: Amount = 0
    unsettled: int = 0
    unsettled_slash: Amount = 0
    completed: int = 0
    given_back: int = 0
    expired: int = 0
    disputes_lost: int = 0
    earned: Amount = 0
    slashed: Amount = 0
    disputes_open: int = 0
    disputes_lapsed: int = 0
    disputes_won: int = 0
    lapse_pay: Amount = 0
    barred: bool = False
    removed: bool = False

    @property
    def free_stake(self) -> int:
        return self.stake - self.active_slash


class Relation(Struct, array_like=True, gc=False):
    """How a worker stands with one creator, in all queues. The counts are of jobs that have a `newcomer_limit`."""

    creator: Address
    worker: Address
    blocked: bool = False
    # Submitted or disputed.
    undecided: int = 0
    completed: int = 0


class PastClaim(Struct, array_like=True, frozen=True, gc=False):
    time_ms: int
    claim: ClaimJob


class Activity(Struct, array_like=True, gc=False):
    """What an account has lately done in a queue, as far as it decides who gets the next job.

    `turns` has, for the last few kinds of its jobs that were taken, the queue's count of claims just afterwards.
    `claims` are its own latest that took a job, timed on the market's clock less its outages.
    """

    queue: str
    address: Address
    turns: dict[str, int]
    claims: list[PastClaim]


class Vote(Struct, array_like=True, frozen=True, gc=False):
    arbiter: Address
    worker_wins: bool


class Delay(Struct, array_like=True, frozen=True, gc=False):
    """A wait that a worker asked for, which keeps the job from its own account."""

    worker: Address
    until_ms: int


class Job(Struct, array_like=True, gc=False):
    """A piece of paid work. `due_ms` ends its claim, review or arbitration, or says when an open job is to be ended.

    `failed_by` has the accounts that gave it back or missed its deadline, each once, and `released_by` an account for
    each time that it was released. `heartbeats` says that its present holder promised them, and `extended_ms` is what
    the creator has added to such a holder's deadline.

    `posted_by` is the granted key that posted it, and `schedule` the name of the schedule that did. `close_ms`, unless
    it is 0, is when anyone may close it, on the clock of `due_ms`. `waiting_for` counts the jobs of `after` that are
    not completed, and `failed_after` is one of them that never will be. `setback` is how its latest claim to bring no
    result ended.
    """

    id: int
    queue: str
    kind: str
    creator: Address
    reward: Amount
    timeout_ms: int
    review_ms: int
    max_retries: int
    priority: int
    not_before: int
    created_ms: int
    payload_hash: Hash | None
    state: JobState = "open"
    worker: Address | None = None
    holder: str | None = None
    slash: Amount = 0
    due_ms: int = 0
    result_hash: Hash | None = None
    idempotency_key: str | None = None
    task: int = 0
    retry_count: int = 0
    error_hash: Hash | None = None
    error_by: Address | None = None
    contested: bool = False
    reason_hash: Hash | None = None
    bond: Amount = 0
    votes: tuple[Vote, ...] = ()
    workers: tuple[Address, ...] | None = None
    exclude: tuple[Address, ...] = ()
    newcomer_limit: int | None = None
    failed_by: tuple[Address, ...] = ()
    heartbeat_ms: int = 0
    heartbeats: bool = False
    extended_ms: int = 0
    needs: dict[str, str | int | float] | None = None
    released_by: tuple[Address, ...] = ()
    posted_by: Address | None = None
    close_ms: int = 0
    rejected_by: Address | None = None
    delay: Delay | None = None
    after: tuple[int, ...] = ()
    waiting_for: int = 0
    failed_after: int = 0
    setback: Setback | None = None
    schedule: str | None = None

    @property
    def rejected(self) -> bool:
        """Whether it ended because a worker said that it can never succeed."""
        return self.setback == "rejected" and self.state == "expired" and not self.contested

    def delayed_for(self, now_ms: int) -> str | None:
        """The account that has to wait for it, if one does."""
        return self.delay.worker if self.delay is not None and now_ms < self.delay.until_ms else None

    @property
    def attempt(self) -> int:
        return self.retry_count + 1

    @property
    def claimed_ms(self) -> int:
        """When a claimed job was claimed, on the clock of `due_ms`."""
        return self.due_ms - self.timeout_ms - self.extended_ms


class Bid(Struct, array_like=True, frozen=True, gc=False):
    worker: Address
    price: Amount
    job: int


class Task(Struct, array_like=True, gc=False):
    """Work that is auctioned. `bids` are the latest round's, oldest first; `counts` has its jobs by state.

    `called_off` says that the creator cancelled the latest round, as against a lack of bids.
    """

    id: int
    queue: str
    kind: str
    creator: Address
    price: Amount
    seats: int
    min_results: int
    timeout_ms: int
    bidding_ms: int
    created_ms: int
    payload_hash: Hash | None
    idempotency_key: str | None
    counts: dict[JobState, int]
    state: TaskState = "created"
    round: int = 0
    ceiling: Amount = 0
    escrow: Amount = 0
    due_ms: int = 0
    bids: tuple[Bid, ...] = ()
    jobs: tuple[int, ...] = ()
    delivered: tuple[Address, ...] = ()
    contested: bool = False
    called_off: bool = False
    workers: tuple[Address, ...] | None = None
    exclude: tuple[Address, ...] = ()
    heartbeat_ms: int = 0
    needs: dict[str, str | int | float] | None = None
    released_by: tuple[Address, ...] = ()
    posted_by: Address | None = None
    close_ms: int = 0

    def count(self, *states: JobState) -> int:
        total = 0
        for state in states:
            total += self.counts.get(state, 0)
        return total

    @property
    def standing(self) -> int:
        return self.count("submitted", "disputed", "completed")

    @property
    def needed(self) -> int:
        return max(1, self.min_results - self.standing)

    @property
    def at_rest(self) -> bool:
        """Nothing happens to it until its creator acts."""
        return self.state in CLOSABLE and not self.count(*LIVE)
