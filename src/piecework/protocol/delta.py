"""The records that a commit changed."""

from typing import Final

from msgspec import Struct

from piecework.protocol.records import Account, Job, JobState, Queue, Task, Totals, Worker

# All that changes in a job as it is claimed, submitted and approved.
PROGRESS: Final = ("id", "state", "due_ms", "worker", "holder", "slash", "result_hash")
Progress = tuple[int, JobState, int, str | None, str | None, int, bytes | None]


def progress_of(jobs: list[Job]) -> list[Progress]:
    return [(job.id, job.state, job.due_ms, job.worker, job.holder, job.slash, job.result_hash) for job in jobs]


class Delta(Struct):
    """Current values by key. None stands for a job or task that is gone, and 0 for a freed idempotency key.

    `freed_keys` also has the keys that were freed and then taken again.
    """

    totals: Totals
    accounts: dict[str, Account] = {}
    queues: dict[str, Queue] = {}
    workers: dict[str, Worker] = {}
    jobs: dict[int, Job | None] = {}
    tasks: dict[int, Task | None] = {}
    keys: dict[str, int] = {}
    freed_keys: list[str] = []


def worker_key(queue: str, address: str) -> str:
    return f"{queue} {address}"


def job_key(queue: str, creator: str, idempotency_key: str) -> str:
    return f"job {creator} {queue} {idempotency_key}"


def task_key(queue: str, creator: str, idempotency_key: str) -> str:
    return f"task {creator} {queue} {idempotency_key}"
