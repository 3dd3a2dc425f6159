"""An attachment as pieces: its value, and each file, array or bytes in it. Some are in memory, and some are stored."""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Final, NamedTuple

import msgspec

from piecework.dashboard.evidence import display
from piecework.dashboard.evidence.display import MOST_PARSED_BYTES
from piecework.dashboard.page_request import PageRequest
from piecework.protocol import attachments, formats, json_values, parts
from piecework.protocol.attachments import HEADER_BYTES, SALT_BYTES, FileRef, Role
from piecework.protocol.errors import Refused
from piecework.protocol.formats import Format
from piecework.protocol.limits import MIB
from piecework.protocol.text import visible

_FORMATS: Final[dict[int | str, Format]] = {
    attachments.JSON: formats.JSON,
    attachments.TEXT: formats.TEXT,
    "json": formats.JSON,
    "text": formats.TEXT,
}
_MOST_LABEL_CHARS: Final = 120


class Holder(NamedTuple):
    """Which attachment. A task's payload goes by the task's id."""

    role: Role
    id: int


@dataclass(frozen=True)
class Content:
    """`size` bytes of a source, from `start`. `sha256` is known for a whole stored file."""

    source: Callable[[int], AsyncGenerator[bytes]]
    size: int
    start: int = 0
    sha256: bytes | None = None

    @classmethod
    def of(cls, data: bytes, start: int = 0) -> "Content":
        async def source(offset: int) -> AsyncGenerator[bytes]:
            for at in range(offset, len(data), MIB // 4):
                yield data[at : at + MIB // 4]

        return cls(source, len(data) - start, start)

    def cut(self, offset: int, size: int) -> "Content":
        return Content(self.source, max(0, min(size, self.size - offset)), self.start + offset)

    async def stream(self) -> AsyncGenerator[bytes]:
        left = self.size
        async with aclosing(self.source(self.start)) as source:
            while left > 0 and (data := await anext(source, b"")):
                yield data[:left]
                left -= len(data)

    async def read(self, offset: int, size: int) -> bytes:
        return b"".join([data async for data in self.cut(offset, size).stream()])


@dataclass(frozen=True)
class Piece:
    """`declared` is None where only the content can say what it is. `part` is None for the value itself."""

    content: Content
    declared: Format | None = None
    part: parts.Part | None = None

    @property
    def label(self) -> str:
        """Where it is in the value, and a file's name."""
        path = ".".join(map(str, self.part.path)) if self.part else ""
        name = self.part.name if isinstance(self.part, parts.FilePart) else ""
        return visible(": ".join(filter(None, (path[:_MOST_LABEL_CHARS], name))), lines=False)

    async def format(self) -> Format:
        return self.declared or formats.format_of(await self.content.read(0, formats.SNIFFED_BYTES))

    async def readable(self) -> Content:
        """The content as it is read on a page, where JSON is indented."""
        if self.declared != formats.JSON or self.content.size > MOST_PARSED_BYTES:
            return self.content
        return Content.of(display.indented(await self.content.read(0, MOST_PARSED_BYTES)))

    def as_text(self, data: bytes, format: Format) -> str:
        """`data` starts at a multiple of 16 in the content, unless it is text."""
        if format.shown_as == "text":
            return data.decode(errors="backslashreplace")
        if format.shown_as == "numbers" and isinstance(self.part, parts.ArrayPart):
            columns = self.part.shape[-1]
            return display.as_numbers(data, self.part.dtype, columns if 0 < columns <= 16 else 8)
        return display.as_hex(data)


async def pieces_of(request: PageRequest, holder: Holder, attachment: bytes, wanted: slice) -> tuple[list[Piece], int]:
    """The `wanted` pieces of an attachment that the market gave this reader, and how many it has in all."""

    def stored(ref: FileRef) -> Content:
        return Content(partial(request.node.files().download, request.key, ref, *holder), ref.size, sha256=ref.sha256)

    body = Content.of(attachment, HEADER_BYTES)
    value, inline, named = Piece(body, _FORMATS.get(attachment[SALT_BYTES])), body, list[parts.Part]()
    # What does not keep to the format is shown as the bytes that it is.
    with suppress(Refused, ValueError, msgspec.DecodeError):
        if attachments.has_parts(attachment):
            header = attachments.header_of(attachment)
            named = header.parts
            if header.stored is None:
                value, inline = _value_of(header), _inline_of(header, body)
            else:
                inline = stored(parts.ref_in(header.stored))
                value = Piece(inline, _FORMATS.get(header.stored.type))
                if header.stored.type == "parts":
                    inner = _stored_header(await inline.read(0, MOST_PARSED_BYTES), inline.size)
                    value, inline, named = _value_of(inner), _inline_of(inner, inline), [*inner.parts, *named]
    starts, end = [], 0
    for part in named:
        starts.append(end)
        end += 0 if isinstance(part, parts.FilePart) else part.size

    def piece(at: int) -> Piece:
        if at < 0:
            return marked
        part = named[at]
        if isinstance(part, parts.FilePart):
            return Piece(stored(parts.ref_in(part)), None, part)
        declared = display.array_format(part.dtype, part.shape) if isinstance(part, parts.ArrayPart) else None
        return Piece(inline.cut(starts[at], part.size), declared, part)

    marked = await _with_places_marked(value, named)
    # A value that is only one file or array has nothing of its own to show.
    is_one_part = len(named) == 1 and not named[0].path and await value.content.read(0, 5) == b"null"
    numbers = range(0 if is_one_part else -1, len(named))
    return [piece(at) for at in numbers[wanted]], len(numbers)


def _value_of(header: parts.Header) -> Piece:
    return Piece(Content.of(bytes(header.value)), formats.JSON)


def _inline_size(header: parts.Header) -> int:
    return sum(part.size for part in header.parts if not isinstance(part, parts.FilePart))


def _inline_of(header: parts.Header, whole: Content) -> Content:
    return whole.cut(whole.size - _inline_size(header), whole.size)


def _stored_header(head: bytes, size: int) -> parts.Header:
    """The header of a stored value, from its start alone, since the rest can be a gigabyte."""
    line = head[: head.index(b"\n")]
    json_values.require_shallow(line)
    header = msgspec.json.decode(line, type=parts.Header)
    if header.refs or len(line) + 1 + _inline_size(header) != size:
        raise ValueError("it is not a stored value")
    return header


async def _with_places_marked(value: Piece, named: Sequence[parts.Part]) -> Piece:
    """The value with a few words where each part belongs, since the null that travels there would read as no answer."""
    if not named or value.declared != formats.JSON or value.content.size > MOST_PARSED_BYTES:
        return value
    try:
        json_values.require_shallow(json := await value.content.read(0, MOST_PARSED_BYTES))
        root = [json_values.decode(json)]
        for part in named:
            *steps, last = (0, *part.path)
            inner: Any = root
            for step in steps:
                inner = inner[step]
            if inner[last] is None:
                inner[last] = f"<{part.__struct_config__.tag}, {part.size:,} bytes>"
    except (ValueError, LookupError, TypeError, msgspec.DecodeError):
        return value
    return replace(value, content=Content.of(json_values.encode(root[0])))
