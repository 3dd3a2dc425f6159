"""The options of a job and of a task, as people give them, and the checked instructions that they stand for."""

from collections.abc import Callable
from datetime import datetime
from typing import Any, TypedDict

from piecework.client.agreement import Same
from piecework.client.session import Session
from piecework.protocol.instructions import CreateJob, CreateTask
from piecework.protocol.transactions import build
from piecework.protocol.units import Seconds, Tokens, to_ms

# Takes a payload and its result, and says whether to pay for it. It may be async.
Check = Callable[[Any, Any], object]


class Options(TypedDict, total=False):
    queue: str
    timeout: Seconds


class JobOptions(Options, total=False):
    max_retries: int
    priority: int
    # A moment, or a delay from now.
    not_before: datetime | Seconds
    review: Seconds


class TaskOptions(Options, total=False):
    seats: int
    agree: int
    bidding: Seconds


class MapOptions(TypedDict, total=False):
    budget: Tokens | None
    name: str | None
    ordered: bool
    window: int


class MapJobOptions(MapOptions, JobOptions, total=False):
    check: Check | None


class MapTaskOptions(MapOptions, TaskOptions, total=False):
    same: Same | None
    rounds: int


_FIELDS = {"timeout": "timeout_ms", "review": "review_ms", "bidding": "bidding_ms", "agree": "min_results"}


def _fields(options: Any, allowed: type) -> dict[str, Any]:
    if unknown := options.keys() - allowed.__annotations__.keys():
        raise TypeError(f"there is no option {min(unknown)!r} here. There are: {', '.join(allowed.__annotations__)}.")
    fields = {_FIELDS.get(name, name): value for name, value in options.items() if value is not None}
    return {"queue": "default"} | {
        name: to_ms(value) if name.endswith("_ms") else value for name, value in fields.items()
    }


def job_order(session: Session, kind: str, reward: Tokens, options: JobOptions, key: str | None = None) -> CreateJob:
    fields = _fields(options, JobOptions)
    if isinstance(start := fields.get("not_before"), datetime):
        fields["not_before"] = to_ms(start.timestamp())
    elif start is not None:
        fields["not_before"] = session.connection.now_ms() + to_ms(start)
    order = build(
        "create_job", fields | {"kind": kind, "reward": session.token.to_units(reward), "idempotency_key": key}
    )
    assert isinstance(order, CreateJob)
    return order


def task_order(session: Session, kind: str, price: Tokens, options: TaskOptions, key: str | None = None) -> CreateTask:
    fields = _fields(options, TaskOptions) | {"kind": kind, "price": session.token.to_units(price)}
    order = build("create_task", fields | {"idempotency_key": key})
    assert isinstance(order, CreateTask)
    return order
