"""A numpy array as a type, a shape and bytes. numpy is optional, and is imported only when an array arrives."""

import math
import re
import sys
from typing import Any, Final

# Only types whose bytes mean the same on every machine. Above all, none that holds objects.
_DTYPE: Final = re.compile(
    r"[<>|](?:b(1)|[iu]([1248])|f([248])|c(8|16)|[SU]([1-9][0-9]{0,5})|[mM](8)\[(?:[YMWDhms]|[munpfa]s)\])"
)
_MOST_DIMENSIONS: Final = 32
# An empty array takes no bytes whatever its shape, but a loop over it can still be long.
_MOST_EMPTY_ROWS: Final = 1 << 20


class RawArray:
    """An array as it travels, and as it arrives where numpy is not installed. `data` is in row-major order."""

    def __init__(self, dtype: str, shape: tuple[int, ...], data: bytes | memoryview) -> None:
        self.dtype, self.shape, self.data = dtype, shape, data

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RawArray) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.dtype, self.shape))

    def __repr__(self) -> str:
        return f"<an array of {self.dtype} with the shape {self.shape}: install numpy to use it>"


def is_array(value: object) -> bool:
    """An array with no dimensions counts as the number that it holds."""
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray) and value.ndim > 0


def size_of(dtype: str, shape: tuple[int, ...]) -> int:
    """How many bytes such an array takes. Raises `ValueError` if it may not travel."""
    if not (found := _DTYPE.fullmatch(dtype)):
        raise ValueError(
            f"an array holds booleans, times, text or common numbers, not {dtype[:20]!r}. Send its .tolist()"
        )
    if not 1 <= len(shape) <= _MOST_DIMENSIONS:
        raise ValueError(f"an array has 1 to {_MOST_DIMENSIONS} dimensions")
    if 0 in shape and math.prod(filter(None, shape)) > _MOST_EMPTY_ROWS:
        raise ValueError(f"the other dimensions of an empty array multiply to {_MOST_EMPTY_ROWS:,} at most")
    return math.prod(shape) * int(found[found.lastindex or 0]) * (4 if dtype[1] == "U" else 1)


def to_raw(array: Any) -> RawArray:
    if isinstance(array, RawArray):
        return array
    if hasattr(array, "mask"):
        raise ValueError("a masked array would arrive without its mask. Send its .data and its .mask")
    size_of(array.dtype.str, array.shape)
    return RawArray(array.dtype.str, array.shape, array.tobytes())


def from_raw(dtype: str, shape: tuple[int, ...], data: memoryview) -> Any:
    try:
        import numpy
    except ImportError:
        return RawArray(dtype, shape, bytes(data))
    # numpy takes any bytes for text or booleans, and misbehaves later on those that it would not have made itself.
    if dtype[1] == "U" and numpy.frombuffer(data, f"{dtype[0]}u4").max(initial=0) > sys.maxunicode:
        raise ValueError("an array of text holds something that is no character")
    if dtype[1] == "b" and numpy.frombuffer(data, "u1").max(initial=0) > 1:
        raise ValueError("an array of booleans holds something other than 0 and 1")
    return numpy.frombuffer(data, dtype).reshape(shape).copy()
