"""Which of a task's results agree."""

from collections.abc import Callable, Mapping
from typing import Any

Same = Callable[[Any, Any], bool]


def equal(one: Any, other: Any) -> bool:
    return bool(one == other)


class Comparison:
    """Results that `same` raises on differ, or a worker could stop a run by sending one of the wrong type."""

    def __init__(self, same: Same) -> None:
        self._same = same
        self.error: Exception | None = None

    def __call__(self, one: Any, other: Any) -> bool:
        try:
            return bool(self._same(one, other))
        except Exception as error:
            self.error = error
            return False


def find_agreement(results: Mapping[int, Any], needed: int, same: Same) -> tuple[int, set[int]] | None:
    """The job whose answer stands and the jobs that agree with it, if they are enough and outnumber every other answer.

    With a tolerance, agreement need not be transitive, so each answer is counted with those that are near it.
    """
    support = {job: {job} for job in results}
    for job, result in results.items():
        for other in results:
            if job < other and same(result, results[other]):
                support[job].add(other)
                support[other].add(job)
    best = max(support, key=lambda job: len(support[job]), default=None)
    if best is None or len(support[best]) < needed:
        return None
    if any(len(support[rival]) >= len(support[best]) for rival in results.keys() - support[best]):
        return None
    return best, support[best]
