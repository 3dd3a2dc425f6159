"""What the market answers."""

from functools import cached_property
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from piecework.protocol.errors import Code
from piecework.protocol.events import Moment
from piecework.protocol.fields import Address, Amount, Count, Hash, Name, Offers
from piecework.protocol.http import MAX_RUN_FAILURES, MAX_RUN_TEXT_CHARS
from piecework.protocol.log import Head, StoredEntry
from piecework.protocol.records import (
    Account,
    Genesis,
    Job,
    KeyGrant,
    PublishedKind,
    Queue,
    Schedule,
    Task,
    Totals,
    Worker,
)
from piecework.protocol.tally import Tally
from piecework.protocol.transactions import Outcome


class Problem(Struct, omit_defaults=True):
    """Why a request was turned away. A standby names the `writer`."""

    code: Code
    message: str
    writer: str | None = None


class Reply(Struct, kw_only=True):
    """Every answer says how far the log has got, the market's time, and what to add to a `due_ms`."""

    position: int = 0
    now_ms: int = 0
    outage_ms: int = 0


class Records(Reply, kw_only=True):
    """Jobs and tasks, with the attachments that were asked for and that the reader may see, by job or task id.

    Attachments beyond the first 4 MiB are left out: ask for the rest by id. `next` continues a list.
    `closed_jobs` and `closed_tasks` have the ids of those that are closed, which come only when they are asked for.
    """

    jobs: list[Job] = []
    tasks: list[Task] = []
    payloads: dict[int, bytes] = {}
    results: dict[int, bytes] = {}
    errors: dict[int, bytes] = {}
    reasons: dict[int, bytes] = {}
    task_payloads: dict[int, bytes] = {}
    next: int | None = None
    closed_jobs: list[int] = []
    closed_tasks: list[int] = []


class Receipt(Records, kw_only=True, dict=True):
    """A transaction's outcomes, in order, with the jobs that it claimed and the records that it asked for.

    `committed_at` is None if nothing was logged, which is so when all that a non-member sent was refused.
    """

    id: Hash
    outcomes: list[Outcome]
    committed_at: int | None
    head: Head

    @cached_property
    def by_id(self) -> dict[str, dict[int, Any]]:
        """The records under "job" and "task". A thousand callers can share a receipt, and each looks for its own."""
        return {"job": {job.id: job for job in self.jobs}, "task": {task.id: task for task in self.tasks}}


class Changes(Records, kw_only=True):
    """The current records of what changed up to `through`, which is where the next request starts."""

    through: int
    gone_jobs: list[int] = []
    gone_tasks: list[int] = []


class Identity(Struct, kw_only=True):
    """The account that a key acts for. If the key was revoked or replaced, or has expired, `ended` says so."""

    key: Address
    account: Address
    name: str | None = None
    grant: KeyGrant | None = None
    member: bool = False
    removed: bool = False
    ended: str | None = None


class MarketInfo(Reply, kw_only=True):
    """`operator` and `node` are the present keys of the two accounts that `genesis` names."""

    genesis: Genesis
    public: bool
    operator: Address | None = None
    node: Address | None = None
    identity: Identity | None = None


class Member(Struct):
    address: Address
    name: str | None
    removed: bool


class Members(Reply, kw_only=True):
    members: list[Member]
    next: str | None = None


class Grants(Reply, kw_only=True):
    grants: list[KeyGrant]


class Description(Struct):
    """What a member has published about a kind, and that member's name."""

    name: str | None
    published: PublishedKind


class Kind(Struct, kw_only=True):
    """One kind in one queue, or with no queue if it is only described.

    `open` counts the jobs that could be claimed now, and `waited_ms` is the longest wait among them. The pay is that of
    open and running jobs and of auctions. `online` counts worker processes, and `lowest_ask` is their least reward.
    """

    kind: str
    queue: str | None
    open: int = 0
    running: int = 0
    auctions: int = 0
    lowest_pay: Amount | None = None
    highest_pay: Amount | None = None
    waited_ms: int = 0
    online: int = 0
    lowest_ask: Amount | None = None
    published: list[Description] = []


class Kinds(Reply, kw_only=True):
    """`more` counts the kinds that did not fit."""

    kinds: list[Kind]
    more: int = 0


class Scheduled(Struct):
    """`next_ms` is None if there is no further tick. `problem` says why the schedule cannot fire, while it cannot."""

    schedule: Schedule
    next_ms: int | None
    problem: str | None


class Schedules(Reply, kw_only=True):
    schedules: list[Scheduled]
    next: str | None = None


class Fate(Reply, kw_only=True):
    """What became of a transaction. `pending` may still commit; `never` cannot."""

    status: Literal["committed", "pending", "never"]
    committed_at: int | None = None
    outcomes: list[Outcome] = []


class Balance(Reply, kw_only=True):
    """An account's money, the disputes in the queues where it is an arbiter, and the workers that it has blocked."""

    account: Account
    staked: Amount
    workers: list[Worker]
    disputes_to_rule: int
    blocked: list[Address] = []


class Queues(Reply, kw_only=True):
    queues: list[Queue]


class Workers(Reply, kw_only=True):
    workers: list[Worker]
    next: str | None = None


class Ledger(Reply, kw_only=True):
    """Every balance at one position."""

    totals: Totals
    accounts: list[Account]
    queues: list[Queue]
    workers: list[Worker]
    head: Head


class Takers(Reply, kw_only=True):
    """How many claims are waiting for such a job from the reader, and the accounts that would take it now or soon."""

    waiting: int
    workers: list[Address] = []


class HeartbeatReply(Reply, kw_only=True):
    """`stop` has those of `started` that the holders no longer hold. `cancelled` is the part that was cancelled."""

    stop: list[int] = []
    cancelled: list[int] = []


class Seen(Struct, kw_only=True):
    """One worker process. `kinds` is None for any kind, and `slots` is None if it sends no heartbeats."""

    address: Address
    queue: str
    holder: str | None
    kinds: tuple[str, ...] | None
    offers: Offers | None
    min_reward: Amount
    slots: int | None
    running: int
    last_seen_ms: int
    online: bool


class Presence(Reply, kw_only=True):
    """Who has been heard since `since_ms`, when this writer started."""

    workers: list[Seen]
    since_ms: int = 0


class News(Reply, kw_only=True):
    """What a job's handler has reported. Lines were dropped if `first_line` is above the `after` that was asked for.

    `next_line` is the next `after`. `ended` says that the job is neither open nor claimed and that no line is left.
    """

    fraction: float | None = None
    note: str = ""
    lines: list[str] = []
    first_line: int = 0
    next_line: int = 0
    attempt: int = 1
    ended: bool = False


WaitReason = Literal[
    "not_waiting",
    "paused",
    "not_before",
    "after",
    "review",
    "no_worker",
    "no_machine",
    "low_reward",
    "kept_from",
    "busy",
    "starting",
]


class Waiting(Reply, kw_only=True):
    """Why a job or task has not started. `message` is for people, and names the way out."""

    reason: WaitReason
    message: str


class RunFailure(Struct, frozen=True):
    """One reason for which items failed, how many did, and the id of one's job or task, or 0."""

    reason: Annotated[str, Meta(max_length=MAX_RUN_TEXT_CHARS)]
    count: Count
    job: Count = 0


class RunReport(Struct, frozen=True, kw_only=True):
    """How far a `map` has got, as its client says. `done` includes `failed`. With `tasks`, the ids are of tasks.

    `id` is the same for each start of a named run. `at_ms` is the market's time, and orders the reports.
    """

    id: Name
    at_ms: Count
    queue: Name
    kind: Name
    name: Annotated[str, Meta(max_length=MAX_RUN_TEXT_CHARS)] | None = None
    state: Literal["running", "finished", "stopped"] = "running"
    why: Annotated[str, Meta(max_length=MAX_RUN_TEXT_CHARS)] = ""
    total: Count | None = None
    done: Count = 0
    failed: Count = 0
    failures: Annotated[tuple[RunFailure, ...], Meta(max_length=MAX_RUN_FAILURES)] = ()
    checks_bought: Count = 0
    checks_passed: Count = 0
    lies: Count = 0
    spent: Amount = 0
    tasks: bool = False
    first_id: Count = 0
    last_id: Count = 0


class Run(RunReport, frozen=True, kw_only=True):
    """A run's latest report. It is `silent` if it says that it is running and has not been heard for a while."""

    creator: Address
    started_ms: int
    heard_ms: int
    left_ms: int | None = None
    silent: bool = False


class Runs(Reply, kw_only=True):
    runs: list[Run]


class History(Reply, kw_only=True):
    """Events, by entry. `next` is the `after`, or the `before`, of the following page."""

    moments: list[Moment]
    next: int | None = None


class ReportRow(Struct, kw_only=True):
    """The figures of one group. What the report is not divided by is None, and so is `worker` where there was none."""

    start_ms: int | None = None
    queue: str | None = None
    kind: str | None = None
    creator: Address | None = None
    worker: Address | None = None
    tally: Tally


class Report(Reply, kw_only=True):
    """Rows by time, and then with the most spent first. `total` includes the `more` rows that did not fit."""

    rows: list[ReportRow]
    total: Tally
    more: int = 0


class LogPage(Reply, kw_only=True):
    entries: list[StoredEntry]
    head: Head


class SignedHead(Reply, kw_only=True):
    """`head` is for the position that was asked for, or for the last entry if the log is shorter."""

    head: Head
