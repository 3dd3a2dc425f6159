"""A job queue in which work is paid for."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Exit hooks run newest first. Ours is registered now, so that a program's own hooks can still use its clients.
from piecework.local import exits as _exits  # noqa: F401

if TYPE_CHECKING:
    from piecework.client.blocking import Job, Market, Task, connect
    from piecework.client.errors import (
        BudgetExceeded,
        CheckFailed,
        Disagreement,
        EarlierJobFailed,
        HistoryRewritten,
        JobFailed,
        JobRejected,
        NoAgreement,
        OutcomeUnknown,
        ResultTimeout,
        RunStopped,
        TaskFailed,
        WrongResults,
    )
    from piecework.client.job import AsyncJob
    from piecework.client.map.items import Keyed
    from piecework.client.market import AsyncMarket, connect_async
    from piecework.client.task import AsyncTask
    from piecework.protocol.errors import PieceworkError, Refused, Unavailable
    from piecework.protocol.files import File
    from piecework.protocol.typed import WrongType
    from piecework.worker.context import current_job
    from piecework.worker.failures import Reject, Retry
    from piecework.worker.worker import Worker

__all__ = [
    "AsyncJob",
    "AsyncMarket",
    "AsyncTask",
    "BudgetExceeded",
    "CheckFailed",
    "Disagreement",
    "EarlierJobFailed",
    "File",
    "HistoryRewritten",
    "Job",
    "JobFailed",
    "JobRejected",
    "Keyed",
    "Market",
    "NoAgreement",
    "OutcomeUnknown",
    "PieceworkError",
    "Refused",
    "Reject",
    "ResultTimeout",
    "Retry",
    "RunStopped",
    "Task",
    "TaskFailed",
    "Unavailable",
    "Worker",
    "WrongResults",
    "WrongType",
    "connect",
    "connect_async",
    "current_job",
]

# Names load on first use, so that the command line and a worker's watchdog start quickly.
_MODULES = (
    "protocol.errors",
    "protocol.files",
    "client.errors",
    "protocol.typed",
    "client.map.items",
    "client.job",
    "client.task",
    "client.market",
    "client.blocking",
)
_WORKER_MODULES = {
    "Worker": ["worker.worker"],
    "current_job": ["worker.context"],
    "Reject": ["worker.failures"],
    "Retry": ["worker.failures"],
}


def _load(name: str) -> Any:
    for module in _WORKER_MODULES.get(name, _MODULES) if name in __all__ else ():
        found = getattr(import_module(f"{__name__}.{module}"), name, None)
        if getattr(found, "__module__", None) == f"{__name__}.{module}":
            globals()[name] = found
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


# A type checker that saw this would take any misspelt name for one that exists.
if not TYPE_CHECKING:
    __getattr__ = _load
