"""Who wins a dispute, from the worker's result and the arbiter's own answers. It has no I/O."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Final, NamedTuple

import msgspec

from piecework.client.agreement import close_enough, equal, number_in, same_throughout
from piecework.protocol import json_values

# How many answers of its own an arbiter needs to vote against a worker.
ANSWERS_NEEDED: Final = 3
# What rounding does to a sum of 32-bit floats, relative to its size and near zero.
_ROUNDING, _ROUNDING_NEAR_ZERO = 1e-5, 1e-6
_DIGITS: Final = re.compile(r"([+-]?[0-9]+(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?)")


class Decision(NamedTuple):
    """`worker_wins` is None to abstain. With `needs_more`, further answers could still lead to a vote."""

    worker_wins: bool | None
    reason: str
    needs_more: bool = False


def decide(result: Any, answers: Sequence[Any], tolerance: float | None = None) -> Decision:
    """`answers` are the arbiter's own for the same payload, at least one."""
    same = equal if tolerance is None else close_enough(tolerance)

    def is_alike(one: Any, other: Any) -> bool:
        return same(one, other) or _differs_harmlessly(one, other, tolerance)

    if not all(is_alike(answers[0], answer) for answer in answers[1:]):
        return Decision(None, "the arbiter's own answers vary")
    if any(same(result, answer) for answer in answers):
        return Decision(True, "the arbiter's result is the same")
    if any(is_alike(result, answer) for answer in answers):
        return Decision(None, "the results differ only by rounding, white space or format, as honest machines' can")
    if len(answers) < ANSWERS_NEEDED:
        return Decision(None, "the arbiter has not repeated its answer", needs_more=True)
    return Decision(False, f"the arbiter got another result, {len(answers)} times")


def _differs_harmlessly(one: Any, other: Any, tolerance: float | None) -> bool:
    relative, absolute = (_ROUNDING, _ROUNDING_NEAR_ZERO) if tolerance is None else (tolerance, tolerance)

    def is_rounded(one: Any, other: Any) -> bool:
        a, b = number_in(one), number_in(other)
        if a is None or b is None or float not in (type(a), type(b)):
            return equal(one, other)
        return math.isclose(a, b, rel_tol=relative, abs_tol=absolute)

    def is_harmless(one: Any, other: Any) -> bool:
        if isinstance(one, str) and isinstance(other, str):
            return same_throughout(_words_and_numbers(one), _words_and_numbers(other), is_rounded)
        return is_rounded(one, other)

    try:
        return any(same_throughout(a, b, is_harmless) for a in _readings(one) for b in _readings(other))
    except (OverflowError, RecursionError):
        return False


def _words_and_numbers(text: str) -> list[str]:
    """Systems differ in their line endings, and in the space that they print around a value."""
    return _DIGITS.split("\n".join([line.rstrip() for line in text.strip().split("\n")]))


def _readings(value: Any) -> list[Any]:
    """The same output is bytes, text or JSON, depending on how its worker was told to read it."""
    readings = [value]
    with suppress(UnicodeDecodeError, msgspec.DecodeError):
        if isinstance(value, bytes):
            readings.append(value.decode())
        if isinstance(readings[-1], str):
            readings.append(json_values.decode(readings[-1]))
    return readings
