"""What can go wrong for a client, beyond a refusal."""

from typing import Any

from piecework.protocol.errors import PieceworkError
from piecework.protocol.log import Head


class OutcomeUnknown(PieceworkError):
    """A transaction was sent and no answer came. It may have been committed, so do not simply send it again."""

    def __init__(self, id: str, expires_ms: int, cause: str) -> None:
        super().__init__(
            f"the outcome of a transaction is unknown: {cause}\n"
            f"Once the market is back, find out with: piecework transaction {id} --expires {expires_ms}"
        )
        self.id = id
        self.expires_ms = expires_ms


class HistoryRewritten(PieceworkError):
    """The node has signed two heads that cannot both be true. Together they prove it."""

    def __init__(self, kept: Head, served: Head, where: object) -> None:
        now = "has another entry there" if served.position == kept.position else f"ends at entry {served.position}"
        super().__init__(
            f"the market's history has changed: its node signed entry {kept.position} for you, and its log now {now}.\n"
            f"The signed head is in {where}. If you accept that the market was restored from a backup, move that file "
            "away."
        )
        self.kept = kept
        self.served = served


class ResultTimeout(PieceworkError, TimeoutError):
    """The wait ended. The work goes on."""


class JobFailed(PieceworkError):
    """A job expired or was cancelled. `error` is what its last worker said, if anything."""

    def __init__(self, message: str, error: str | None = None) -> None:
        super().__init__(f"{message} Its worker said: {error}" if error else message)
        self.error = error


class JobRejected(JobFailed):
    """A worker said that the job can never succeed, so it is not tried again. `error` is its reason."""


class EarlierJobFailed(JobFailed):
    """A job was cancelled and refunded because one that it comes after failed. `earlier` is that one's id."""

    def __init__(self, job: int, earlier: int) -> None:
        super().__init__(
            f"job {job} was cancelled and refunded, because job {earlier}, which it comes after, failed. "
            f"See: piecework job show {earlier}"
        )
        self.earlier = earlier


class CheckFailed(JobFailed):
    """A result did not pass `check`, and it was too late to dispute it. `result` is what the worker sent."""

    def __init__(self, job: int, result: Any) -> None:
        super().__init__(f"the result of job {job} did not pass the check, and could no longer be disputed.")
        self.result = result


class TaskFailed(PieceworkError):
    """A task ended with no answer."""


class NoAgreement(TaskFailed):
    """Too few results agree. `results` has them by job id; none was approved or disputed."""

    def __init__(self, message: str, results: dict[int, Any]) -> None:
        super().__init__(message)
        self.results = results


class RunStopped(PieceworkError):
    """A `map` ended before its input did."""


class Disagreement(RunStopped):
    """Workers answered one payload differently, and nothing could say who is right. `results` are by job id."""

    def __init__(self, shown: list[str], results: dict[int, Any]) -> None:
        ways_out = (
            "If close answers are as good, compare them with same= (--tolerance).",
            "If answers may vary, judge each with check= (--check), or take them all with verify=False (--no-verify).",
            "If one is false, block its worker (piecework block) and start again, or add a worker to break the tie.",
            "Results that are neither approved nor disputed are paid for when their review ends.",
        )
        cause = "workers gave different answers for the same payload, so the run stopped. Nothing was disputed for it."
        super().__init__("\n".join([cause, *shown, *ways_out]))
        self.results = results


class WrongResults(RunStopped):
    """A worker was caught lying after some of its results had been yielded.

    `corrections` has the right result for each wrong one, by job id. The jobs in `unconfirmed` could not be redone.
    """

    def __init__(self) -> None:
        self.corrections: dict[int, Any] = {}
        self.unconfirmed: set[int] = set()

    def __str__(self) -> str:
        return (
            f"a worker was caught lying after some of its results had been yielded. {len(self.corrections):,} of those "
            f"were wrong, and {len(self.unconfirmed):,} could not be redone. See `corrections` and `unconfirmed`."
        )


class BudgetExceeded(RunStopped):
    """The next item would have cost more than the budget has left."""
