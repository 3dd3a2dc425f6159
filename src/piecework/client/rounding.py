"""Differences that prove no lie, since honest machines show them: rounding, white space, format and encoders."""

import math
import re
from contextlib import suppress
from typing import Any, Final

import msgspec

from piecework.client.agreement import equal, number_in, same_throughout
from piecework.protocol import json_values
from piecework.protocol.files import File, safe_suffix
from piecework.protocol.formats import format_of

# What rounding does to a sum of 32-bit floats, relative to its size and near zero.
_ROUNDING, _ROUNDING_NEAR_ZERO = 1e-5, 1e-6
# An encoder's output depends on its build and on how many cores it has, but its size changes little.
_ENCODED: Final = re.compile(r"jpe?g|png|gif|webp|avif|heic|mp3|m4a|aac|flac|og[agv]|opus|mp4|m4v|mov|webm|mkv|avi")
_ENCODED_SIZES: Final = 0.25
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
        return is_rounded(one, other) or _may_be_encoded_alike(one, other)

    try:
        return any(same_throughout(a, b, is_harmless) for a in _readings(one) for b in _readings(other))
    except (OverflowError, RecursionError):
        return False


def _may_be_encoded_alike(one: Any, other: Any) -> bool:
    """Whether both are images, sound or video, in one format and of about one size."""
    if not (isinstance(one, bytes | File) and isinstance(other, bytes | File)):
        return False
    (extension, size), (other_extension, other_size) = _extension_and_size(one), _extension_and_size(other)
    is_same_format = extension == other_extension and _ENCODED.fullmatch(extension) is not None
    return is_same_format and math.isclose(size, other_size, rel_tol=_ENCODED_SIZES)


def _extension_and_size(value: bytes | File) -> tuple[str, int]:
    """A file goes by its name, since its content may not be on this machine."""
    if isinstance(value, File):
        return safe_suffix(value.name)[1:].lower(), value.size
    return format_of(value).extension, len(value)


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
