"""The state that the rules act on, and the few ways in which they may change it."""

from collections import defaultdict
from itertools import groupby
from operator import attrgetter

from piecework.protocol.attachments import StoredRole
from piecework.protocol.delta import Delta, relation_key, worker_key
from piecework.protocol.errors import Refused, no_such_queue
from piecework.protocol.events import Credit, Debit, Event
from piecework.protocol.keys import short
from piecework.protocol.records import (
    TERMINAL,
    Account,
    Activity,
    Genesis,
    Job,
    JobState,
    KeyGrant,
    PublishedKind,
    Queue,
    Relation,
    Rotation,
    Schedule,
    Task,
    TaskState,
    Totals,
    Worker,
)
from piecework.protocol.tally import Group, Tally
from piecework.rules import caps
from piecework.rules.book import Book, Lane
from piecework.rules.owned import Owned

_kind = attrgetter("kind")


def by_kind(jobs: list[Job]) -> list[list[Job]]:
    return [jobs] if len(jobs) == 1 else [list(alike) for _, alike in groupby(jobs, _kind)]


class Effects:
    """What the instructions of one entry did."""

    def __init__(self, totals: Totals) -> None:
        self.delta = Delta(totals)
        # The changed jobs again, by whether `Market.transition` or `Market.rewrite` noted them. One can be in both.
        self.transitioned: list[Job] = []
        self.rewritten: dict[int, Job | None] = {}
        # The last values of the jobs and tasks that `delta` gives as gone.
        self.removed: list[Job | Task] = []
        # Those of them that were closed, which leaves out the jobs of bids that lost their seats.
        self.closed_jobs: list[Job] = []
        self.closed_tasks: list[Task] = []
        self.events: list[Event] = []
        self.tallies: defaultdict[Group, Tally] = defaultdict(Tally)
        # The hash that each job or task now has in a role, or None where its attachment is deleted.
        self.attachments: defaultdict[StoredRole, dict[int, bytes | None]] = defaultdict(dict)
        # The id of the schedule that has each payload which a new job was given without its being sent.
        self.scheduled_payloads: dict[bytes, int] = {}


class Market:
    """Every account, queue and worker, every live job and task, and whatever else has been loaded.

    Looking up an account, a queue or a worker marks it as changed, so that no change to one can be missed.
    """

    def __init__(self, genesis: Genesis) -> None:
        self.genesis = genesis
        self.show = genesis.token.show
        self.now_ms = genesis.started_ms
        self.totals = Totals(resumed_ms=genesis.started_ms)
        self.accounts = {address: Account(address, member=True) for address in (genesis.operator, genesis.node)}
        self.queues: dict[str, Queue] = {}
        self.workers: dict[str, Worker] = {}
        self.relations: dict[str, Relation] = {}
        # The workers that each creator has blocked: an index of `relations`.
        self.blocked: dict[str, set[str]] = {}
        self.activity: dict[str, Activity] = {}
        self.grants: Owned[KeyGrant] = Owned()
        self.kinds: Owned[PublishedKind] = Owned()
        self.schedules: Owned[Schedule] = Owned()
        # The address of each name: an index of `accounts`.
        self.names: dict[str, str] = {}
        # The grant under which the present transaction was signed. Only what limits a key reads it.
        self.acting: KeyGrant | None = None
        self.jobs: dict[int, Job] = {}
        self.tasks: dict[int, Task] = {}
        self.keys: dict[str, int] = {}
        self.book = Book(self.jobs, self.queues, self.workers, self.activity)
        # The workers that may now take jobs that were kept from them.
        self.admitted: set[str] = set()
        self._start_effects()

    def _start_effects(self) -> None:
        self._effects = Effects(self.totals)
        self.changed = self._effects.delta
        self._rewritten = self._effects.rewritten
        self.attachments = self._effects.attachments
        self.scheduled_payloads = self._effects.scheduled_payloads
        self.record = self._effects.events.append

    def take_effects(self) -> Effects:
        effects = self._effects
        self._start_effects()
        return effects

    def take_openings(self) -> tuple[set[Lane], set[str]]:
        """Why a claim that found no job may find one now: the lanes that gained jobs, and the admitted workers."""
        openings = self.book.fresh, self.admitted
        self.book.fresh, self.admitted = set(), set()
        return openings

    def standing_records(self) -> Delta:
        """Every record but the jobs and tasks."""
        return Delta(
            self.totals,
            self.accounts,
            self.queues,
            self.workers,
            relations=self.relations,
            activity=self.activity,
            grants={**self.grants},
            kinds={**self.kinds},
            schedules={**self.schedules},
        )

    def install(self, delta: Delta) -> None:
        """Load stored records. Rebuild the book afterwards."""
        self.totals = self.changed.totals = delta.totals
        for address, account in delta.accounts.items():
            self.index_name(self.accounts.get(address, account), account.name)
        self.accounts.update(delta.accounts)
        self.queues.update(delta.queues)
        self.workers.update(delta.workers)
        self.relations.update(delta.relations)
        for relation in delta.relations.values():
            self.index_block(relation)
        self.activity.update(delta.activity)
        for field in ("grants", "kinds", "schedules"):
            for key, record in getattr(delta, field).items():
                getattr(self, field).put(key, record)
        self.keys.update(delta.keys)
        for id, job in delta.jobs.items():
            if job is None:
                self.jobs.pop(id, None)
            else:
                self.jobs[id] = job
        for id, task in delta.tasks.items():
            if task is None:
                self.tasks.pop(id, None)
            else:
                self.tasks[id] = task

    # Time

    def advance(self, now_ms: int) -> None:
        assert now_ms >= self.now_ms, "the market's clock never runs backwards"
        self.now_ms = now_ms
        self.book.release(now_ms)

    def due_in(self, duration_ms: int) -> int:
        return self.now_ms - self.totals.outage_ms + duration_ms

    def has_passed(self, due_ms: int) -> bool:
        return self.now_ms - self.totals.outage_ms > due_ms

    # Keys

    @property
    def rotations(self) -> tuple[Rotation, ...]:
        return self.totals.rotations

    @property
    def operator(self) -> str:
        """The operator's present key. Its account is `genesis.operator` for good."""
        return self.totals.present_key(self.genesis, "operator")

    @property
    def node(self) -> str:
        """The node's present key. Its account is `genesis.node` for good."""
        return self.totals.present_key(self.genesis, "node")

    def key_of(self, account: str) -> str:
        """The key that now signs for an account with all its rights."""
        return {self.genesis.operator: self.operator, self.genesis.node: self.node}.get(account, account)

    def owner_of(self, key: str) -> str:
        """The account that a key belongs to, whether or not it can still act for it."""
        if (grant := self.grants.get(key)) is not None:
            return grant.account
        return {self.operator: self.genesis.operator, self.node: self.genesis.node}.get(key, key)

    def account_of(self, key: str, now_ms: int | None = None) -> str:
        """The account that a key acts for. Refuses a key that was revoked or replaced, or that has expired."""
        if (grant := self.grants.get(key)) is not None:
            if grant.is_live(self.now_ms if now_ms is None else now_ms):
                return grant.account
            ended, owner = "was revoked" if grant.revoked else "has expired", self.who(grant.account)
            raise Refused("not_allowed", f"the grant of key {short(key)} {ended}. Ask {owner} for another.")
        if self.totals.rotations:
            for present, account in (self.operator, self.genesis.operator), (self.node, self.genesis.node):
                if key == present:
                    return account
                if key == account:
                    raise Refused("not_allowed", f"key {short(key)} was replaced by {present}. Use that one.")
        return key

    @property
    def acting_key(self) -> str | None:
        return None if self.acting is None else self.acting.key

    def who(self, address: str) -> str:
        """An account, as messages show it."""
        account = self.accounts.get(address)
        return (account and account.name) or short(address)

    def index_name(self, account: Account, name: str | None) -> None:
        """Note that an account is about to get this name."""
        if account.name is not None and self.names.get(account.name) == account.address:
            del self.names[account.name]
        if name is not None:
            self.names[name] = account.address

    def put(self, field: str, key: str, record: KeyGrant | PublishedKind | Schedule | None) -> None:
        """Store a grant, a published kind or a schedule, or with None delete it."""
        getattr(self, field).put(key, record)
        getattr(self.changed, field)[key] = record

    # Look-ups

    def account(self, address: str) -> Account:
        """The account of `address`, which is opened if it has none: for effects, not for guards."""
        account = self.accounts.get(address)
        if account is None:
            account = self.accounts[address] = Account(address)
        self.changed.accounts[address] = account
        return account

    def is_member(self, address: str) -> bool:
        account = self.accounts.get(address)
        return account is not None and account.member

    def relation(self, creator: str, worker: str) -> Relation:
        """Their relation, which is made if they have none: for effects, not for guards."""
        key = relation_key(creator, worker)
        relation = self.changed.relations[key] = self.relations.setdefault(key, Relation(creator, worker))
        return relation

    def activity_of(self, queue: Queue, address: str) -> Activity:
        """The account's activity, which is made if it has none: for effects, not for guards."""
        key = worker_key(queue.name, address)
        if key not in self.activity:
            self.activity[key] = Activity(queue.name, address, {}, [])
        activity = self.changed.activity[key] = self.activity[key]
        return activity

    def index_block(self, relation: Relation) -> None:
        blocked = self.blocked.setdefault(relation.creator, set())
        (blocked.add if relation.blocked else blocked.discard)(relation.worker)

    def queue(self, name: str) -> Queue:
        try:
            queue = self.changed.queues[name] = self.queues[name]
        except KeyError:
            raise no_such_queue(name) from None
        return queue

    def job(self, id: int) -> Job:
        try:
            return self.jobs[id]
        except KeyError:
            raise _missing("job", id, self.totals.last_job) from None

    def task(self, id: int) -> Task:
        try:
            return self.tasks[id]
        except KeyError:
            raise _missing("task", id, self.totals.last_task) from None

    # Money

    def require_funds(self, address: str, amount: int, purpose: str) -> None:
        caps.require_cap(self, amount, purpose)
        account = self.accounts.get(address)
        wallet = account.wallet if account else 0
        if wallet >= amount:
            return
        missing = self.genesis.token.to_text(amount - wallet)
        way_out = (
            f"Deposit the rest: piecework vault deposit {missing}"
            if self.genesis.vault
            else f"Ask the operator for credit: piecework mint {address} {missing} --key operator"
        )
        raise Refused(
            "insufficient_funds",
            f"{purpose} needs {self.show(amount)}, but {self.who(address)} has {self.show(wallet)}.\n{way_out}",
        )

    def debit(
        self, what: Debit, account: Account, amount: int, job: int = 0, task: int = 0, detail: str | None = None
    ) -> None:
        account.wallet = wallet = account.wallet - amount
        assert wallet >= 0, "a wallet is never overdrawn"
        self.record(Event(what, account.address, job, amount, wallet, task, detail))

    def credit(
        self, what: Credit, account: Account, amount: int, job: int = 0, task: int = 0, detail: str | None = None
    ) -> None:
        account.wallet = wallet = account.wallet + amount
        self.record(Event(what, account.address, job, amount, wallet, task, detail))

    def escrow(
        self,
        what: Debit,
        queue: Queue,
        creator: Account,
        amount: int,
        job: int,
        task: int = 0,
        detail: str | None = None,
    ) -> None:
        """Move money from a creator's wallet to the vault."""
        self.debit(what, creator, amount, job, task, detail)
        self.hold(queue, creator, amount)

    def hold(self, queue: Queue, creator: Account, amount: int) -> None:
        """Put in the vault what `debit` has taken from a creator's wallet."""
        creator.escrowed += amount
        queue.vault += amount
        caps.charge(self, amount)

    def release(self, what: Credit, queue: Queue, to: str, amount: int, job: int, task: int) -> None:
        """Move money from the vault to a wallet."""
        if amount:
            queue.vault -= amount
            assert queue.vault >= 0, "a vault is never overdrawn"
            self.credit(what, self.account(to), amount, job, task)

    def refund(self, what: Credit, queue: Queue, work: Job | Task, amount: int) -> None:
        """Return a creator's own escrow to its wallet."""
        if amount:
            self.end_escrow(what, queue, work, amount)

    def end_escrow(self, what: Credit, queue: Queue, work: Job | Task, amount: int) -> None:
        """A refund that is recorded even when it is 0, since its event is what says that the job or task ended."""
        account = self.account(work.creator)
        account.escrowed -= amount
        queue.vault -= amount
        assert queue.vault >= 0, "a vault is never overdrawn"
        job, task = (work.id, work.task) if isinstance(work, Job) else (0, work.id)
        self.credit(what, account, amount, job, task)
        if task or work.posted_by:
            caps.free_cap(self, work, amount)

    def tally(self, job: Job) -> Tally:
        """The figures of this entry for the job's queue, kind, creator and present worker. No rule reads them."""
        return self._effects.tallies[job.queue, job.kind, job.creator, job.worker or ""]

    # Jobs and tasks

    def add_jobs(self, queue: Queue, jobs: list[Job]) -> None:
        """`jobs` have the next ids, and are of one task or of none."""
        added = {job.id: job for job in jobs}
        self.jobs |= added
        self.changed.jobs |= added
        self._rewritten |= added
        self.totals.last_job += len(jobs)
        queue.jobs["open"] += len(jobs)
        if jobs and jobs[0].task:
            counts = self._task_counts(jobs[0])
            counts["open"] = counts.get("open", 0) + len(jobs)

    def move_job(self, queue: Queue, job: Job, state: JobState, due_ms: int = 0) -> None:
        self._move(queue, [job], state)
        job.due_ms = due_ms
        self.rewrite(job)

    def rewrite(self, job: Job) -> None:
        """Note that any of its fields may have changed."""
        self.changed.jobs[job.id] = self._rewritten[job.id] = job

    def transition(self, queue: Queue, jobs: list[Job], state: JobState) -> None:
        """Move jobs that are all in one state, the cheap way: only the fields of a transition are stored for recovery.

        Those are listed in store/pending.py. To change any other, call `rewrite` too.
        """
        self._move(queue, jobs, state)
        self._effects.transitioned += jobs

    def _move(self, queue: Queue, jobs: list[Job], state: JobState) -> None:
        before, changed = jobs[0].state, self.changed.jobs
        queue.jobs[before] -= len(jobs)
        queue.jobs[state] += len(jobs)
        for job in jobs:
            job.state = state
            job.due_ms = 0
            changed[job.id] = job
            if job.task:
                counts = self._task_counts(job)
                counts[before] -= 1
                counts[state] = counts.get(state, 0) + 1
        if state not in TERMINAL:
            return
        # The job of a bid that was called off never counted as posted.
        for alike in () if before == "open" and jobs[0].task else by_kind(jobs):
            setattr(tally := self.tally(alike[0]), state, getattr(tally, state) + len(alike))
        if queue.terms.close_after_ms is not None:
            self._close_later(jobs, self.due_in(queue.terms.close_after_ms))

    def _close_later(self, jobs: list[Job], close_ms: int) -> None:
        for job in jobs:
            if not job.task:
                job.close_ms = close_ms
                self.rewrite(job)
            elif (task := self.tasks[job.task]).close_ms:
                # A failed task can still have results under review, and its time counts from the last of them.
                task.close_ms = close_ms

    def remove_job(self, queue: Queue, job: Job) -> None:
        queue.jobs[job.state] -= 1
        if job.task:
            self._task_counts(job)[job.state] -= 1
        del self.jobs[job.id]
        self.changed.jobs[job.id] = self._rewritten[job.id] = None
        self._effects.removed.append(job)

    def close_job(self, queue: Queue, job: Job) -> None:
        self.remove_job(queue, job)
        queue.closed_jobs[job.state] = queue.closed_jobs.get(job.state, 0) + 1
        self._effects.closed_jobs.append(job)

    def close_task(self, queue: Queue, task: Task) -> None:
        queue.tasks[task.state] -= 1
        queue.closed_tasks[task.state] = queue.closed_tasks.get(task.state, 0) + 1
        self._effects.closed_tasks.append(task)
        del self.tasks[task.id]
        self.changed.tasks[task.id] = None
        self._effects.removed.append(task)

    def _task_counts(self, job: Job) -> dict[JobState, int]:
        task = self.changed.tasks[job.task] = self.tasks[job.task]
        return task.counts

    def move_task(self, queue: Queue, task: Task, state: TaskState, by: str, due_ms: int = 0) -> None:
        queue.tasks[task.state] -= 1
        queue.tasks[state] += 1
        task.state = state
        task.due_ms = due_ms
        keep_ms = queue.terms.close_after_ms
        task.close_ms = self.due_in(keep_ms) if keep_ms and state in ("completed", "failed", "cancelled") else 0
        self.changed.tasks[task.id] = task
        self.record(Event("task_moved", by, task=task.id, detail=state))

    def set_key(self, key: str, id: int) -> None:
        self.keys[key] = self.changed.keys[key] = id

    def free_key(self, key: str) -> None:
        self.set_key(key, 0)
        self.changed.freed_keys.append(key)


def _missing(noun: str, id: int, last: int) -> Refused:
    reason = "is gone: it was closed" if 1 <= id <= last else "does not exist"
    return Refused("not_found", f"{noun} {id} {reason}. See: piecework {noun} list")
