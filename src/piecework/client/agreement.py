"""When two results are the same, and which of a task's results agree."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, Final

from piecework.protocol.arrays import is_array
from piecework.protocol.errors import Refused

Same = Callable[[Any, Any], bool]

# The lengths are bounded so that reading a stranger's number is always quick.
_NUMBER: Final = re.compile(r"[+-]?(?:[0-9]{1,300}(?:\.[0-9]{0,300})?|\.[0-9]{1,300})(?:[eE][+-]?[0-9]{1,3})?")


def same_throughout(one: Any, other: Any, same: Same) -> bool:
    """Whether lists and objects have the same shape, and `same` holds for each pair of the other values in them."""
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(same_throughout(a, b, same) for a, b in zip(one, other, strict=True))
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same_throughout(one[key], other[key], same) for key in one)
    if is_array(one) or is_array(other):
        return is_array(one) and is_array(other) and _same_arrays(one, other, same)
    return same(one, other)


def _same_arrays(one: Any, other: Any, same: Same) -> bool:
    """`same` sees only the elements that differ. Two that are both NaN do not."""
    if one.shape != other.shape or one.dtype.kind != other.dtype.kind:
        return False
    differs = (one != other) & ((one == one) | (other == other))
    return all(same(a.item(), b.item()) for a, b in zip(one[differs], other[differs], strict=True))


def equal(one: Any, other: Any) -> bool:
    """Like `==`, except that JSON's `true` is not 1 and its `false` is not 0, and that arrays are compared whole."""
    return same_throughout(one, other, lambda a, b: a == b and isinstance(a, bool) == isinstance(b, bool))


def number_in(value: Any) -> int | float | None:
    """The value of a number, or of text that is only a number and the white space around it."""
    if isinstance(value, str) and _NUMBER.fullmatch(text := value.strip()):
        value = int(text) if text.lstrip("+-").isdigit() else float(text)
    return value if type(value) is int or (type(value) is float and math.isfinite(value)) else None


def close_enough(tolerance: float) -> Same:
    """Numbers are the same within this relative or absolute tolerance, and all else has to be equal.

    Text that is only a number, as a program prints it, is compared with other such text in the same way.
    """
    if not 0 <= tolerance < 1:
        raise Refused("invalid", f"a tolerance is at least 0 and below 1, such as 1e-6, not {tolerance}.")

    def is_close(one: Any, other: Any) -> bool:
        a, b = number_in(one), number_in(other)
        if a is None or b is None or isinstance(one, str) != isinstance(other, str):
            return equal(one, other)
        try:
            return a == b or (tolerance > 0 and math.isclose(a, b, rel_tol=tolerance, abs_tol=tolerance))
        except OverflowError:
            return False

    return lambda one, other: same_throughout(one, other, is_close)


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
