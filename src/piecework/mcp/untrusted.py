"""Other people's text on its way to an agent: marked as data, and bounded in size.

A reply is one line of JSON, and whatever someone else wrote is the value of an `untrusted` field in it.
"""

import base64
import json
import re
from bisect import bisect_right
from typing import Any, Final

import msgspec

from piecework.protocol.arrays import RawArray, is_array
from piecework.protocol.files import File

# The characters of other people's text that one reply has room for, and that a name or a message gets.
REPLY_CHARS: Final = 16_000
BRIEF_CHARS: Final = 600

# JSON escapes quotes and newlines. These are the tags and fences that a client may put around a reply, and all that
# is outside ASCII, of which `_escape` lets only the visible through.
_SUSPECT: Final = re.compile(r"[<>`\x7f-\U0010ffff]")
# Python calls these fillers and variation selectors printable, but they show as nothing, and can spell hidden text.
_BLANK: Final = re.compile("[\u034f\u115f\u1160\u180b-\u180f\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]")


def to_line(reply: object) -> str:
    """JSON that decodes to exactly `reply`, with no line break, tag, code fence or invisible character."""
    return _SUSPECT.sub(_escape, _to_json(reply))


def _escape(found: re.Match[str]) -> str:
    character = found[0]
    if character.isascii():
        return f"\\u{ord(character):04x}"
    return character if character.isprintable() and not _BLANK.match(character) else json.dumps(character)[1:-1]


def _to_json(value: object) -> str:
    return msgspec.json.encode(value, enc_hook=_describe).decode()


def _describe(value: Any) -> Any:
    if isinstance(value, File):
        return {"file": value.name, "bytes": value.size}
    if isinstance(value, RawArray):
        return {"dtype": value.dtype, "shape": value.shape, "base64": value.data}
    return value.tolist() if is_array(value) else str(value)


def as_text(value: object) -> tuple[str, str]:
    """The name of a format, and `value` in it."""
    if isinstance(value, bytes):
        return "base64", base64.b64encode(value).decode()
    return ("text", value) if isinstance(value, str) else ("json", _to_json(value))


def untrusted(value: object, room: int = BRIEF_CHARS, offset: int = 0) -> dict[str, Any]:
    """`value` itself if it takes at most `room` characters of a reply, and otherwise a piece of its text."""
    format, text = as_text(value)
    if not offset and format != "base64" and len(text) <= room and len(to_line(value)) <= room:
        return {"untrusted": value}
    piece = text[offset : offset + room]
    # An escaped character takes up to twelve, so it is the written length that has to fit.
    length = max(1, bisect_right(range(1, len(piece) + 1), room, key=lambda length: len(to_line(piece[:length]))))
    marked = {"untrusted": piece[:length], "format": format, "total_chars": len(text)}
    return marked | ({"next_offset": offset + length} if offset + length < len(text) else {})
