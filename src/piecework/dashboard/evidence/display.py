"""Telling what bytes are from their start, and writing them as text. A sender's name for a file decides nothing."""

import re
import struct
from contextlib import suppress
from itertools import islice
from typing import Final, Literal, NamedTuple

import msgspec

from piecework.protocol import json_values
from piecework.protocol.limits import MIB

SNIFFED_BYTES: Final = 1024
# Parsing more would hold up commits.
MOST_PARSED_BYTES: Final = MIB


class Format(NamedTuple):
    name: str
    extension: str
    shown_as: Literal["text", "hex", "numbers", "image", "audio", "video"]
    # Only formats that cannot hold a script have a type of their own. So SVG and HTML are text.
    content_type: str = "application/octet-stream"


JSON: Final = Format("JSON", "json", "text")
TEXT: Final = Format("text", "txt", "text")
BINARY: Final = Format("bytes", "bin", "hex")

_SIGNATURES: Final = {
    rb"\x89PNG\r\n\x1a\n": Format("PNG image", "png", "image", "image/png"),
    rb"\xff\xd8\xff": Format("JPEG image", "jpg", "image", "image/jpeg"),
    rb"GIF8[79]a": Format("GIF image", "gif", "image", "image/gif"),
    rb"RIFF....WEBP": Format("WebP image", "webp", "image", "image/webp"),
    rb"BM....\0\0\0\0": Format("BMP image", "bmp", "image", "image/bmp"),
    rb"....ftypavi[fs]": Format("AVIF image", "avif", "image", "image/avif"),
    rb"....ftyp(hei|mif1)": Format("HEIC image", "heic", "hex"),
    rb"II\*\0|MM\0\*": Format("TIFF image", "tiff", "hex"),
    rb"RIFF....WAVE": Format("WAV audio", "wav", "audio", "audio/wav"),
    rb"ID3[\x02-\x04]|\xff[\xe3\xf2\xf3\xfa\xfb]": Format("MP3 audio", "mp3", "audio", "audio/mpeg"),
    rb"fLaC": Format("FLAC audio", "flac", "audio", "audio/flac"),
    rb"OggS\0": Format("Ogg audio", "ogg", "audio", "audio/ogg"),
    rb"....ftypM4A ": Format("MP4 audio", "m4a", "audio", "audio/mp4"),
    rb"....ftypqt  ": Format("QuickTime video", "mov", "video", "video/mp4"),
    rb"....ftyp": Format("MP4 video", "mp4", "video", "video/mp4"),
    rb"\x1a\x45\xdf\xa3.{0,60}webm": Format("WebM video", "webm", "video", "video/webm"),
    rb"\x1a\x45\xdf\xa3": Format("Matroska video", "mkv", "video", "video/x-matroska"),
    rb"PK\x03\x04": Format("ZIP archive", "zip", "hex"),
    rb"\x1f\x8b\x08": Format("gzip archive", "gz", "hex"),
}
_PDF: Final = Format("PDF document", "pdf", "hex")
_NOT_IN_TEXT: Final = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_STRUCT_CODES: Final = dict(zip("b1 i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split(), "?bhiqBHIQefd", strict=True))  # noqa: SIM905
_MOST_INDENTED_BYTES: Final = 16 * MIB


def format_of(head: bytes) -> Format:
    head = head[:SNIFFED_BYTES]
    if head.startswith(b"%PDF-"):
        return _PDF
    # A few bytes that are not UTF-8 are an older encoding, or a character that `head` cuts in two.
    if not _NOT_IN_TEXT.search(head) and 5 * head.decode(errors="replace").count("\ufffd") <= len(head):
        return TEXT
    return next((found for start, found in _SIGNATURES.items() if re.match(start, head, re.DOTALL)), BINARY)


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
