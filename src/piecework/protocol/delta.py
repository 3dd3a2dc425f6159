"""The records that a commit changed."""

from msgspec import Struct

from piecework.protocol.records import (
    Account,
    Activity,
    Job,
    KeyGrant,
    PublishedKind,
    Queue,
    Relation,
    Schedule,
    Task,
    Totals,
    Worker,
)


class Delta(Struct):
    """Current values by key. None stands for a record that is gone, and 0 for a freed idempotency key.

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
    relations: dict[str, Relation] = {}
    activity: dict[str, Activity] = {}
    grants: dict[str, KeyGrant | None] = {}
    kinds: dict[str, PublishedKind | None] = {}
    schedules: dict[str, Schedule | None] = {}


def worker_key(queue: str, address: str) -> str:
    return f"{queue} {address}"


def relation_key(creator: str, worker: str) -> str:
    return f"{creator} {worker}"


def owned_key(owner: str, name: str) -> str:
    """The key of a published kind or of a schedule."""
    return f"{owner} {name}"


def job_key(queue: str, creator: str, idempotency_key: str) -> str:
    return f"job {creator} {queue} {idempotency_key}"


def task_key(queue: str, creator: str, idempotency_key: str) -> str:
    return f"task {creator} {queue} {idempotency_key}"
