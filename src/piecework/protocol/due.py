"""The instruction that anyone may send to move a job or a task on. Every crank goes by this."""

from piecework.protocol.instructions import (
    ApproveResult,
    CloseBidding,
    CompleteTask,
    EndJob,
    ExpireDispute,
    FailedBids,
    Instruction,
    MarkAsFailed,
    MarkAsSubmitted,
    ReclaimExpired,
)
from piecework.protocol.records import Job, Task

_AFTER_DUE = {"open": EndJob, "claimed": ReclaimExpired, "submitted": ApproveResult, "disputed": ExpireDispute}


def due_for_job(job: Job, running_ms: int) -> Instruction | None:
    """`running_ms` is the market's time less its outages."""
    if job.due_ms and running_ms > job.due_ms:
        return _AFTER_DUE[job.state](job.id)
    return None


def due_for_task(task: Task, running_ms: int) -> Instruction | None:
    if task.state == "accepting_bids":
        if running_ms <= task.due_ms:
            return None
        return CloseBidding(task.id) if len(task.bids) >= task.needed else FailedBids(task.id)
    if task.state not in ("bidding_closed", "submitted") or task.count("claimed"):
        return None
    if task.standing < task.min_results:
        return MarkAsFailed(task.id)
    if task.state == "bidding_closed":
        return MarkAsSubmitted(task.id)
    return None if task.count("submitted", "disputed") else CompleteTask(task.id)
