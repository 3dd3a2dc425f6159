"""Differences between results that honest machines show: rounding, white space and format. They prove no lie."""

import math
import re
from contextlib import suppress
from typing import Any, Final

import msgspec

from piecework.client.agreement import equal, number_in, same_throughout
from piecework.protocol import json_values

# What rounding does to a sum of 32-bit floats, relative to its size and near zero.
_ROUNDING, _ROUNDING_NEAR_ZERO = 1e-5, 1e-6
_DIGITS: Final = re.compile(r"([+-]?[0-9]+(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?)")


def differs_harmlessly(one: Any, other: Any, tolerance: float | None = None) -> bool:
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
