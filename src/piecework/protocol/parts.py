"""The content of an attachment with parts: one line of JSON, and then the bytes of the parts that travel inline.

A part is what JSON cannot hold: a file, bytes or an array. The value has null in its place, and the part has the path
to that place. What is read here comes from a stranger, and every flaw in it raises `ValueError`.
"""

from collections.abc import Iterable
from functools import partial
from typing import Annotated, Any, Final, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from piecework.protocol import arrays, json_values
from piecework.protocol.files import File, FileRef, FindFile, is_plain_name
from piecework.protocol.limits import MAX_JSON_DEPTH, MIB

MAX_FILES: Final = 1000
# A stored value is read into memory whole, and JSON takes many times its length there.
MAX_STORED_BYTES: Final = 1024 * MIB
MAX_STORED_JSON_BYTES: Final = 256 * MIB
STORED_NAME: Final = "value"

Count = Annotated[int, Meta(ge=0, lt=2**53)]
Hash = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
StoredType = Literal["json", "text", "bytes", "parts"]

_NULL: Final = Raw(b"null")


class _Part(Struct, tag_field="type", forbid_unknown_fields=True):
    path: Annotated[tuple[str | Count, ...], Meta(max_length=MAX_JSON_DEPTH)]
    size: Count


class BytesPart(_Part, tag="bytes"):
    pass


class ArrayPart(_Part, tag="array"):
    dtype: str
    shape: tuple[Count, ...]

    def __post_init__(self) -> None:
        if arrays.size_of(self.dtype, self.shape) != self.size:
            raise ValueError("an array's size does not follow from its dtype and shape")


class FilePart(_Part, tag="file"):
    name: str
    sha256: Hash

    def __post_init__(self) -> None:
        if not is_plain_name(self.name):
            raise ValueError("a file's name has 1 to 255 bytes, with no slash or control, and is not . or ..")


class StoredValue(Struct, forbid_unknown_fields=True):
    """A value that is too large for an attachment. A file has what would have followed the attachment's letter."""

    type: StoredType
    size: Count
    sha256: Hash

    def __post_init__(self) -> None:
        require_storable(self.type, self.size)


Part = BytesPart | ArrayPart | FilePart


class Header(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """With `stored`, there is no `value`, and the only parts are the files that go into the stored value."""

    value: Raw = _NULL
    parts: list[Part] = []
    stored: StoredValue | None = None

    @property
    def files(self) -> list[FilePart]:
        return [part for part in self.parts if isinstance(part, FilePart)]

    @property
    def names(self) -> dict[FileRef, str]:
        """Every stored file that it names, with one of the names that it gives it."""
        stored = {ref_in(self.stored): STORED_NAME} if self.stored else {}
        return stored | {ref_in(file): file.name for file in self.files}

    @property
    def refs(self) -> list[FileRef]:
        return list(self.names)


_decode_header = msgspec.json.Decoder(Header).decode


def ref_in(named: FilePart | StoredValue) -> FileRef:
    return FileRef(bytes.fromhex(named.sha256), named.size)


def require_storable(type: StoredType, size: int) -> None:
    if size > (most := MAX_STORED_JSON_BYTES if type == "json" else MAX_STORED_BYTES):
        raise ValueError(
            f"{size:,} bytes is over the limit of {most // MIB:,} MiB for {type} in memory. "
            "Write it to a file, and send piecework.File(path)"
        )


def write(value: bytes, parts: list[Part], inline: Iterable[bytes | memoryview], stored: StoredValue | None) -> bytes:
    """`value` is JSON on one line."""
    return b"".join([json_values.encode(Header(Raw(value), parts, stored)), b"\n", *inline])


def read(content: bytes, start: int = 0) -> tuple[Header, memoryview]:
    """The header that begins at `start`, and the inline bytes. This does not decode the value."""
    if (end := content.find(b"\n", start)) < 0:
        raise ValueError("its header does not end in a newline")
    require_storable("json", end - start)
    json_values.require_shallow(line := content[start:end], MAX_JSON_DEPTH + 1)
    header, inline = _decode_header(line), memoryview(content)[end + 1 :]
    if len(files := header.files) > MAX_FILES:
        raise ValueError(f"it names {len(files):,} files, and the limit is {MAX_FILES:,}")
    if header.stored and (header.value != _NULL or len(files) < len(header.parts)):
        raise ValueError("beside a stored value there can only be files")
    if sum(part.size for part in header.parts if not isinstance(part, FilePart)) != len(inline):
        raise ValueError("the sizes of its parts do not add up to the bytes after its header")
    return header, inline


def put_together(value: Any, parts: Iterable[Part], inline: memoryview, files: FindFile) -> Any:
    """`value` with each part in its place."""
    root, end = [value], 0
    for part in parts:
        if isinstance(part, FilePart):
            ref = ref_in(part)
            made: Any = File.known(ref, part.name, partial(files, ref, part.name), is_from_market=True)
        else:
            data, end = inline[end : end + part.size], end + part.size
            made = bytes(data) if isinstance(part, BytesPart) else arrays.from_raw(part.dtype, part.shape, data)
        holder: Any = None
        found: Any = root
        for step in (0, *part.path):
            is_in_list = type(found) is list and type(step) is int and step < len(found)
            if not (is_in_list or (type(found) is dict and step in found)):
                raise ValueError("a part's path leads nowhere in the value")
            holder, found = found, found[step]
        if found is not None:
            raise ValueError("a part's place in the value does not hold null")
        holder[step] = made
    return root[0]


class TakenApart:
    """A value as JSON with null for each part, and those parts. Making one hashes the value's files."""

    def __init__(self, value: object, *, sort_keys: bool) -> None:
        self.parts: list[Part] = []
        self.inline: list[bytes | memoryview] = []
        self.files: list[File] = []
        # For `deepcopy`: what stands for each file and each view of memory as it is now, by its id.
        self.as_sent: dict[int, Any] = {}
        self.json = json_values.encode(self._take(json_values.to_plain(value, sort_keys=sort_keys), ()))
        json_values.require_shallow(self.json)

    def _take(self, value: Any, path: tuple[str | int, ...]) -> Any:
        if isinstance(value, dict):
            return {key: self._take(inner, (*path, key)) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self._take(inner, (*path, at)) for at, inner in enumerate(value)]
        if isinstance(value, File):
            self._take_file(value, path)
        elif isinstance(value, arrays.RawArray):
            self.inline.append(value.data)
            self.parts.append(ArrayPart(path, len(value.data), value.dtype, value.shape))
        elif isinstance(value, json_values.BINARY):
            self.inline.append(data := bytes(value))
            self.parts.append(BytesPart(path, len(data)))
            self.as_sent[id(value)] = data
        else:
            return value
        return None

    def _take_file(self, file: File, path: tuple[str | int, ...]) -> None:
        if len(self.files) == MAX_FILES:
            raise ValueError(f"one value holds {MAX_FILES:,} files at most. Send an archive of them")
        self.files.append(sent := file.as_it_is_now())
        self.parts.append(FilePart(path, sent.size, sent.name, sent.ref.sha256.hex()))
        self.as_sent[id(file)] = sent
