"""Who may read which attachment."""

from collections.abc import Sequence

from piecework.engine.access import has_right
from piecework.engine.record_loader import RecordLoader
from piecework.protocol.attachments import ROLES, Role, StoredRole
from piecework.protocol.delta import worker_key
from piecework.protocol.limits import MAX_INLINE_BYTES
from piecework.protocol.records import Job, Task
from piecework.protocol.replies import Records
from piecework.rules.market import Market
from piecework.rules.matching import is_blocked, is_welcome
from piecework.rules.workers import has_access, may_work


class Viewer:
    """Decides which attachments one key may read. The operator's key has no special access.

    A granted key sees what its account does, in the parts that its rights let it play: creator, worker or arbiter.
    """

    def __init__(self, market: Market, loader: RecordLoader, key: str) -> None:
        """The caller has made sure that `key` still acts for its account."""
        self._market, self._loader, self._key = market, loader, key
        self._account = account = market.owner_of(key)
        self._sees_all_posted = has_right(market, key, "read", "review")
        # The account's address in each part, or no address if the key may not play it.
        self._worker = account if has_right(market, key, "read", "work") else ""
        self._arbiter = account if has_right(market, key, "read", "rule") else ""

    def attach(self, records: Records, roles: tuple[Role, ...]) -> None:
        """Add to `records` those of its attachments that this key may read, as far as they fit."""
        room = MAX_INLINE_BYTES
        for role in dict.fromkeys(roles):
            if room > 0 and (ids := self._readable(role, records)):
                found = self._loader.attachments(role, ids, room)
                setattr(records, role, found)
                room -= sum(map(len, found.values()))

    def readable_of(self, attachments: Sequence[tuple[StoredRole, int]]) -> list[tuple[Role, int]]:
        """Those that this key may read. A task's payload goes by the task's id."""
        readable: list[tuple[Role, int]] = []
        for role in ROLES:
            if not (ids := [id for each, id in attachments if each == role]):
                continue
            records = Records()
            if role == "task_payloads":
                records.tasks = self._loader.tasks(ids)
                ids = [id for task in records.tasks for id in task.jobs]
            records.jobs = self._loader.jobs(ids)
            readable += [(role, id) for id in self._readable(role, records)]
        return readable

    def _readable(self, role: Role, records: Records) -> list[int]:
        jobs = records.jobs
        match role:
            case "payloads":
                return [job.id for job in jobs if job.payload_hash and not job.task and self._sees_payload(job)]
            case "task_payloads":
                by_job = [job.task for job in jobs if job.payload_hash and job.task and self._sees_payload(job)]
                by_task = [task.id for task in records.tasks if task.payload_hash and self._sees_task_payload(task)]
                return list(dict.fromkeys(by_job + by_task))
            case "results":
                inputs = self.inputs_among(jobs)
                return [job.id for job in jobs if job.result_hash and (self.sees_result(job) or job.id in inputs)]
            case "reasons":
                return [job.id for job in jobs if job.reason_hash and self.sees_result(job)]
            case "errors":
                return [
                    job.id
                    for job in jobs
                    if job.error_hash and (job.error_by == self._worker or self._creates(job) or self.judges(job))
                ]

    def inputs_among(self, jobs: list[Job]) -> set[int]:
        """The ids of those jobs, and maybe others, whose results are the inputs of a job that it holds or judges."""
        market = self._market
        if not market.book.dependents:
            return set()
        later_ids = set[int]().union(*(market.book.dependents.get(job.id, ()) for job in jobs))
        later = (job for job in map(market.jobs.__getitem__, later_ids) if job.state != "open")
        return set[int]().union(*(job.after for job in later if job.worker == self._worker or self.judges(job)))

    def _creates(self, work: Job | Task) -> bool:
        if work.creator != self._account:
            return False
        if self._sees_all_posted:
            return True
        if isinstance(work, Job) and work.task:
            return any(map(self._creates, self._loader.tasks([work.task])))
        return work.posted_by == self._key and has_right(self._market, self._key, "post")

    def _sees_payload(self, job: Job) -> bool:
        if job.worker == self._worker:
            if job.state in ("claimed", "submitted", "disputed") or self._creates(job):
                return True
            queue, worker = self._market.queues[job.queue], self._market.workers[worker_key(job.queue, self._worker)]
            is_shut_out = not has_access(queue, worker) or is_blocked(self._market, job.creator, self._worker)
            return job.state != "cancelled" and not is_shut_out
        return self._creates(job) or self.judges(job)

    def _sees_task_payload(self, task: Task) -> bool:
        if self._creates(task) or self.judges(task):
            return True
        worker = self._market.workers.get(worker_key(task.queue, self._worker))
        if task.state != "accepting_bids" or worker is None:
            return False
        return may_work(self._market.queues[task.queue], worker) and is_welcome(self._market, task, self._worker)

    def sees_result(self, job: Job) -> bool:
        return (
            (job.creator == self._account and self._sees_all_posted)
            or job.worker == self._worker
            or self._creates(job)
            or self.judges(job)
        )

    def judges(self, work: Job | Task) -> bool:
        if self._arbiter not in self._market.queues[work.queue].terms.arbiters:
            return False
        task = work.task if isinstance(work, Job) else 0
        return work.contested or any(one.contested for one in self._loader.tasks([task] if task else []))

    def hide_others(self, records: Records) -> None:
        """Leave what a removed member may see: its own work, and what it needs to finish a job or to vote."""
        inputs = self.inputs_among(records.jobs)
        records.jobs = [job for job in records.jobs if job.id in inputs or self.is_concerned_in(job)]
        records.tasks = list(filter(self.is_concerned_in, records.tasks))
        records.closed_jobs = sorted({job.id for job in records.jobs}.intersection(records.closed_jobs))
        records.closed_tasks = sorted({task.id for task in records.tasks}.intersection(records.closed_tasks))

    def is_concerned_in(self, work: Job | Task) -> bool:
        workers = (work.worker,) if isinstance(work, Job) else (*work.delivered, *(bid.worker for bid in work.bids))
        return self._account in (work.creator, *workers) or self.judges(work)
