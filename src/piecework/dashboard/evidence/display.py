"""Writing bytes, arrays and JSON as text for a page, and an array as a file."""

import struct
from contextlib import suppress
from itertools import islice
from typing import Final

import msgspec

from piecework.protocol import json_values
from piecework.protocol.formats import Format
from piecework.protocol.limits import MIB

# Parsing more would hold up commits.
MOST_PARSED_BYTES: Final = MIB
_STRUCT_CODES: Final = dict(zip("b1 i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split(), "?bhiqBHIQefd", strict=True))  # noqa: SIM905
_MOST_INDENTED_BYTES: Final = 16 * MIB


def array_format(dtype: str, shape: tuple[int, ...]) -> Format:
    kind = {"b": "bool", "i": "int", "u": "uint", "f": "float"}.get(dtype[1])
    name = dtype[1:] if kind is None else kind if kind == "bool" else f"{kind}{8 * int(dtype[2:])}"
    return Format(f"{name} array of {' by '.join(map(str, shape))}", "npy", "numbers" if kind else "hex")


def npy_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    """What goes before an array's bytes in a file that `numpy.load` reads."""
    fields = repr({"descr": dtype, "fortran_order": False, "shape": shape}).encode()
    fields += b" " * (-(len(fields) + 11) % 64) + b"\n"
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(fields)) + fields


def as_hex(data: bytes) -> str:
    return "\n".join(data[at : at + 16].hex(" ") for at in range(0, len(data), 16))


def as_numbers(data: bytes, dtype: str, per_line: int) -> str:
    code = dtype[0].replace("|", "<") + _STRUCT_CODES[dtype[1:]]
    # Nine digits tell any two float32 apart, where `str` would give the seventeen of a float64.
    show = "{:.9g}".format if code[1] in "ef" else str
    numbers = (show(number) for (number,) in struct.iter_unpack(code, data))
    return "\n".join(iter(lambda: ", ".join(islice(numbers, per_line)), ""))


def indented(json: bytes) -> bytes:
    """Only white space moves, so numbers keep every digit. What is not JSON, or would grow too much, stays as it is."""
    with suppress(ValueError, RecursionError, msgspec.DecodeError):
        json_values.require_shallow(json, _MOST_INDENTED_BYTES // max(1, len(json)))
        return msgspec.json.format(json)
    return json
