"""Who wins a dispute, from the worker's result and the arbiter's own answers. It has no I/O."""

from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from piecework.client.agreement import close_enough, equal
from piecework.client.rounding import differs_harmlessly

# How many answers of its own an arbiter needs to vote against a worker.
ANSWERS_NEEDED: Final = 3


class Decision(NamedTuple):
    """`worker_wins` is None to abstain. With `needs_more`, further answers could still lead to a vote."""

    worker_wins: bool | None
    reason: str
    needs_more: bool = False


def decide(result: Any, answers: Sequence[Any], tolerance: float | None = None) -> Decision:
    """`answers` are the arbiter's own for the same payload, at least one."""
    same = equal if tolerance is None else close_enough(tolerance)

    def is_alike(one: Any, other: Any) -> bool:
        return same(one, other) or differs_harmlessly(one, other, tolerance)

    if not all(is_alike(answers[0], answer) for answer in answers[1:]):
        return Decision(None, "the arbiter's own answers vary")
    if any(same(result, answer) for answer in answers):
        return Decision(True, "the arbiter's result is the same")
    if any(is_alike(result, answer) for answer in answers):
        return Decision(None, "the results differ only by rounding, white space, format or encoder")
    if len(answers) < ANSWERS_NEEDED:
        return Decision(None, "the arbiter has not repeated its answer", needs_more=True)
    return Decision(False, f"the arbiter got another result, {len(answers)} times")
