"""Every read, declared once. The HTTP routes and the API's schema follow from these."""

from functools import cache
from typing import Annotated, Any, ClassVar, Generic, Literal, TypeVar, get_args

from msgspec import Meta, Struct

from piecework.protocol import replies
from piecework.protocol.attachments import Role
from piecework.protocol.fields import Address, Amount, IdempotencyKey, Name, Offers
from piecework.protocol.http import MAX_HOLDERS
from piecework.protocol.limits import MAX_ACTIVE, MAX_KINDS, MAX_PAGE, MAX_REPORT_ROWS, MAX_WAIT_MS, MINUTE
from piecework.protocol.records import JobState, TaskState

R = TypeVar("R", bound=replies.Reply)

# What a database column can hold.
Number = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Ids = Annotated[tuple[Number, ...], Meta(max_length=MAX_PAGE)]
Keys = Annotated[tuple[IdempotencyKey, ...], Meta(max_length=100)]
Roles = Annotated[tuple[Role, ...], Meta(max_length=16)]
JobStates = Annotated[tuple[JobState, ...], Meta(max_length=16)]
TaskStates = Annotated[tuple[TaskState, ...], Meta(max_length=16)]
Limit = Annotated[int, Meta(ge=1, le=MAX_PAGE)]
Wait = Annotated[int, Meta(ge=0, le=MAX_WAIT_MS)]
Party = Annotated[str, Meta(pattern=r"^[0-9A-Za-z]{32,44}$(?!\n)")]


class Query(Struct, Generic[R], forbid_unknown_fields=True, omit_defaults=True, frozen=True):
    path: ClassVar[str]
    # A "POST" query travels as a body, like an envelope.
    method: ClassVar[Literal["GET", "POST"]] = "GET"
    # Whether it tells nothing of other keys, so that a key that is not yet a member may ask.
    open_to_all: ClassVar[bool] = False

    @classmethod
    @cache
    def reply_type(cls) -> type[R]:
        bases: Any = next(vars(base)["__orig_bases__"] for base in cls.__mro__ if "__orig_bases__" in vars(base))
        reply: type[R] = get_args(bases[0])[0]
        return reply


class GetMarket(Query[replies.MarketInfo], frozen=True):
    """The market's id, keys, token and time. Needs no token.

    With a token, or a `proof` of a key, it also says which account that key acts for.
    """

    path = "/v1/market"
    open_to_all = True

    proof: Annotated[str, Meta(max_length=200)] | None = None


class GetFate(Query[replies.Fate], frozen=True):
    """Whether a transaction was committed. Only with its `expires_ms` can the answer be `never`."""

    path = "/v1/fate"

    id: Annotated[str, Meta(pattern=r"^[0-9a-f]{64}$(?!\n)")]
    expires_ms: Number | None = None


class GetHead(Query[replies.SignedHead], frozen=True):
    """The node's signature on an entry's hash; by default the last entry's. Needs no token."""

    path = "/v1/head"
    open_to_all = True

    position: Annotated[int, Meta(ge=1, le=2**63 - 1)] | None = None


class GetBalance(Query[replies.Balance], frozen=True):
    """A key's wallet, escrow and stakes. Any key may read its own."""

    path = "/v1/balance"

    address: Address


class ListQueues(Query[replies.Queues], frozen=True):
    """Every queue, or the one with this name."""

    path = "/v1/queues"

    name: Name | None = None


class ListWorkers(Query[replies.Workers], frozen=True):
    """Workers, by queue and address. `after` is the `next` of the page before."""

    path = "/v1/workers"

    queue: Name | None = None
    address: Party | None = None
    after: str = ""
    limit: Limit = 100


class ListMembers(Query[replies.Members], frozen=True):
    """Members by address, removed ones too. `named` keeps to those with a name. `after` is the last page's `next`."""

    path = "/v1/members"

    address: Party | None = None
    name: Name | None = None
    named: bool = False
    after: str = ""
    limit: Limit = MAX_PAGE


class ListGrants(Query[replies.Grants], frozen=True):
    """The keys that an account has granted, by default the reader's. Some may be revoked, or have expired."""

    path = "/v1/grants"

    account: Party | None = None


class ListKinds(Query[replies.Kinds], frozen=True):
    """The kinds of work that are wanted, offered or described, the most wanted first.

    Schemas and examples come only when a `kind` is asked for.
    """

    path = "/v1/kinds"

    queue: Name | None = None
    kind: Name | None = None
    limit: Annotated[int, Meta(ge=1, le=500)] = 100


class ListSchedules(Query[replies.Schedules], frozen=True):
    """Schedules by creator and name, each with its next tick. `after` is the last page's `next`."""

    path = "/v1/schedules"

    creator: Party | None = None
    after: str = ""
    limit: Limit = 100


class GetLedger(Query[replies.Ledger], frozen=True):
    """Every wallet, vault and stake at one position."""

    path = "/v1/ledger"


class CountTakers(Query[replies.Takers], frozen=True):
    """Who would take a job of this kind and reward from the reader, now or soon. `needs` is the job's, as JSON."""

    path = "/v1/takers"

    queue: Name
    kind: Name
    reward: Amount
    needs: str = ""


class Listing(Query[replies.Records], frozen=True):
    ids: Ids = ()
    keys: Keys = ()
    queue: Name | None = None
    kind: Name | None = None
    creator: Party | None = None
    before: Number | None = None
    limit: Limit = 100
    include: Roles = ()
    closed: bool = False


class ListJobs(Listing, frozen=True):
    """Jobs by `ids`, by idempotency `keys` (with `queue` and `creator`), or newest first by the other filters.

    With `closed`, closed ones come too, with no key, hash or attachment. Their `close_ms` is when they were closed.
    """

    path = "/v1/jobs"

    worker: Party | None = None
    states: JobStates = ()


class ListTasks(Listing, frozen=True):
    """Tasks, found in the same ways as jobs."""

    path = "/v1/tasks"

    states: TaskStates = ()


class GetChanges(Query[replies.Changes], frozen=True):
    """The jobs and tasks that changed after a position. If there are none yet, it waits for `wait_ms`.

    `worker` and `states` select jobs and `task_states` tasks, by their current records. `include` passes over
    completed jobs. `about` keeps to what a creator or a bidder needs to hear of.
    """

    path = "/v1/changes"

    after: Number
    only: Literal["jobs", "tasks"] | None = None
    queue: Name | None = None
    creator: Party | None = None
    worker: Party | None = None
    states: JobStates = ()
    task_states: TaskStates = ()
    include: Roles = ()
    wait_ms: Wait = 0
    about: Literal["answers", "bids"] | None = None


class GetHistory(Query[replies.History], frozen=True):
    """The timeline of one `job` or `task`, or the movements of one `address`'s money, after a position.

    `since_ms` and `until_ms` bound the time, the second exclusively. A page holds whole entries.
    """

    path = "/v1/history"

    job: Number | None = None
    task: Number | None = None
    address: Party | None = None
    after: Number = 0
    since_ms: Number = 0
    until_ms: Number | None = None

    def __post_init__(self) -> None:
        if [self.job, self.task, self.address].count(None) != 2:
            raise ValueError("give one of job, task and address")


class ListEvents(Query[replies.History], frozen=True):
    """A worker's slashes (`losses`) or an arbiter's votes (`rulings`), newest first, before a position.

    A page holds whole entries, until it has `limit` events.
    """

    path = "/v1/events"

    address: Party
    about: Literal["losses", "rulings"]
    before: Number | None = None
    limit: Limit = 100


class GetReport(Query[replies.Report], frozen=True):
    """Spending, earnings, slashes and jobs from `since_ms` until just before `until_ms`, closed jobs included.

    There is a row for each value of the fields in `by`, and with `step_ms` for each such period from `since_ms` on.
    `party` keeps to what an account created or worked on.
    """

    path = "/v1/report"

    since_ms: Number = 0
    until_ms: Number | None = None
    by: Annotated[tuple[Literal["queue", "kind", "creator", "worker"], ...], Meta(max_length=4)] = ()
    step_ms: Annotated[int, Meta(ge=MINUTE, le=2**53)] | None = None
    queue: Name | None = None
    kind: Name | None = None
    creator: Party | None = None
    worker: Party | None = None
    party: Party | None = None
    limit: Annotated[int, Meta(ge=1, le=MAX_REPORT_ROWS)] = MAX_PAGE


class GetLog(Query[replies.LogPage], frozen=True):
    """The entries after a position, about 4 MiB at a time."""

    path = "/v1/log"

    after: Number = 0
    limit: Limit = MAX_PAGE


class JobNews(Struct, forbid_unknown_fields=True, omit_defaults=True, frozen=True):
    """A running job's progress and log. `first_line` numbers the first of `lines`, from 0 in each attempt.

    So sending it twice adds nothing. The progress stays as it was if both `fraction` and `note` are left out.
    """

    job: Number
    fraction: Annotated[float, Meta(ge=0, le=1)] | None = None
    note: str = ""
    first_line: Annotated[int, Meta(ge=0, le=2**40)] = 0
    lines: tuple[str, ...] = ()


class SendHeartbeat(Query[replies.HeartbeatReply], frozen=True):
    """A worker says that it is alive, what it takes, and which jobs it has started.

    `holders` are the names in its claims and bids, its own first. `started` has the jobs that are running, or are
    finished and not yet delivered. With `leaving` it is listed as offline at once.
    """

    path = "/v1/heartbeat"
    method = "POST"

    queue: Name
    holders: Annotated[tuple[Name, ...], Meta(min_length=1, max_length=MAX_HOLDERS)]
    kinds: Annotated[tuple[Name, ...], Meta(max_length=10 * MAX_KINDS)] | None = None
    min_reward: Amount = 0
    offers: Offers | None = None
    slots: Annotated[int, Meta(ge=0, le=MAX_ACTIVE)] = 1
    started: Annotated[tuple[Number, ...], Meta(max_length=MAX_ACTIVE)] = ()
    news: Annotated[list[JobNews], Meta(max_length=MAX_ACTIVE)] = []
    leaving: bool = False


class ListPresence(Query[replies.Presence], frozen=True):
    """The worker processes that were heard lately, by queue, address and holder."""

    path = "/v1/presence"

    queue: Name | None = None
    address: Party | None = None


class GetNews(Query[replies.News], frozen=True):
    """A job's progress, and its log from line `after` on, for those who may see its result.

    If there is no such line yet and the job has not ended, it waits `wait_ms` for a line, new progress or the end.
    """

    path = "/v1/news"

    job: Number
    after: Number = 0
    wait_ms: Wait = 0


class ExplainWait(Query[replies.Waiting], frozen=True):
    """Why one `job` or `task` has not started."""

    path = "/v1/why"

    job: Number | None = None
    task: Number | None = None

    def __post_init__(self) -> None:
        if (self.job is None) == (self.task is None):
            raise ValueError("give one of job and task")


class ReportRun(Query[replies.Reply], replies.RunReport, frozen=True, kw_only=True):
    """A creator's client says how far a run has got, about every second and at its end. Nothing of it is logged."""

    path = "/v1/run"
    method = "POST"


class ListRuns(Query[replies.Runs], frozen=True):
    """Runs, the latest to start first. Only the creator's account sees `name`, `why` and `failures`."""

    path = "/v1/runs"

    creator: Party | None = None
    queue: Name | None = None
    id: Name | None = None
    limit: Limit = 100


def _routes(base: type[Query[Any]]) -> list[type[Query[Any]]]:
    return [route for child in base.__subclasses__() for route in _routes(child) or [child]]


QUERIES = _routes(Query)
