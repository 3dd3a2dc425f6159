"""Who may read which attachment."""

from piecework.engine.record_loader import RecordLoader
from piecework.protocol.attachments import Role
from piecework.protocol.delta import worker_key
from piecework.protocol.limits import MAX_INLINE_BYTES
from piecework.protocol.records import Job, Task
from piecework.protocol.replies import Records
from piecework.rules.market import Market
from piecework.rules.matching import is_blocked, is_welcome
from piecework.rules.workers import has_access, may_work


class Viewer:
    """Decides which attachments one key may read. The operator's key has no special access."""

    def __init__(self, market: Market, loader: RecordLoader, address: str) -> None:
        self._market = market
        self._loader = loader
        self._address = address

    def attach(self, records: Records, roles: tuple[Role, ...]) -> None:
        """Add to `records` those of its attachments that this key may read, as far as they fit."""
        room = MAX_INLINE_BYTES
        for role in dict.fromkeys(roles):
            if room > 0 and (ids := self._readable(role, records)):
                found = self._loader.attachments(role, ids, room)
                setattr(records, role, found)
                room -= sum(map(len, found.values()))

    def readable_of(self, attachments: list[tuple[Role, int]]) -> list[tuple[Role, int]]:
        """Those that this key may read. A task's payload goes by the task's id."""
        readable: list[tuple[Role, int]] = []
        for role in dict.fromkeys(role for role, _ in attachments):
            ids, records = [id for each, id in attachments if each == role], Records()
            if role == "task_payloads":
                records.tasks = self._loader.tasks(ids)
                ids = [id for task in records.tasks for id in task.jobs]
            records.jobs = self._loader.jobs(ids)
            readable += [(role, id) for id in self._readable(role, records)]
        return readable

    def _readable(self, role: Role, records: Records) -> list[int]:
        me, jobs = self._address, records.jobs
        match role:
            case "payloads":
                return [job.id for job in jobs if job.payload_hash and not job.task and self._sees_payload(job)]
            case "task_payloads":
                by_job = [job.task for job in jobs if job.payload_hash and job.task and self._sees_payload(job)]
                by_task = [task.id for task in records.tasks if task.payload_hash and self._sees_task_payload(task)]
                return list(dict.fromkeys(by_job + by_task))
            case "results":
                return [job.id for job in jobs if job.result_hash and self.sees_result(job)]
            case "reasons":
                return [job.id for job in jobs if job.reason_hash and self.sees_result(job)]
            case "errors":
                return [
                    job.id
                    for job in jobs
                    if job.error_hash and (me in (job.creator, job.error_by) or self._judges(job))
                ]

    def _sees_payload(self, job: Job) -> bool:
        if job.worker == self._address:
            if job.state in ("claimed", "submitted", "disputed") or job.creator == job.worker:
                return True
            queue, worker = self._market.queues[job.queue], self._market.workers[worker_key(job.queue, job.worker)]
            is_shut_out = not has_access(queue, worker) or is_blocked(self._market, job.creator, job.worker)
            return job.state != "cancelled" and not is_shut_out
        return job.creator == self._address or self._judges(job)

    def _sees_task_payload(self, task: Task) -> bool:
        if task.creator == self._address or (task.contested and self._arbitrates(task.queue)):
            return True
        worker = self._market.workers.get(worker_key(task.queue, self._address))
        if task.state != "accepting_bids" or worker is None:
            return False
        return may_work(self._market.queues[task.queue], worker) and is_welcome(self._market, task, self._address)

    def sees_result(self, job: Job) -> bool:
        return self._address in (job.creator, job.worker) or self._judges(job)

    def _judges(self, job: Job) -> bool:
        if not self._arbitrates(job.queue):
            return False
        return job.contested or any(task.contested for task in self._loader.tasks([job.task] if job.task else []))

    def _arbitrates(self, queue: str) -> bool:
        return self._address in self._market.queues[queue].terms.arbiters
