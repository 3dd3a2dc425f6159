"""Values that hold files, bytes or arrays, as JSON and on disk."""

import base64
import math
import re
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final

import msgspec

from piecework.local.atomic import atomic_file, sync_folder
from piecework.protocol.arrays import RawArray, is_array, to_raw
from piecework.protocol.files import File, safe_suffix

# What stood at one `path` in a value: its `type`, which is "file", "bytes" or "array", and what else is known of it.
PartNote = dict[str, Any]

# numpy's names for numbers, and those of `struct`, since numpy may not be installed.
_NUMBER_FORMATS: Final = dict(
    zip(("b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"), "?bhiqBHIQefd", strict=True)
)
# Lists take many times an array's memory.
_MOST_LISTED: Final = 10_000_000
_NOT_KEPT_IN_NAME: Final = re.compile(r"^[^A-Za-z0-9]+|[^A-Za-z0-9_-]+")


def as_json(value: Any, place: Callable[[File], str]) -> tuple[Any, list[PartNote]]:
    """A value that came from the market, with text or lists for its parts, and a note on each. `place` names a file."""
    notes: list[PartNote] = []

    def plain(value: Any, *path: str | int) -> Any:
        if isinstance(value, dict):
            return {key: plain(inner, *path, key) for key, inner in value.items()}
        if isinstance(value, list):
            return [plain(inner, *path, at) for at, inner in enumerate(value)]
        if isinstance(value, File):
            note = {"type": "file", "name": value.name, "size": value.size, "sha256": value.ref.sha256.hex()}
            value = place(value)
        elif isinstance(value, bytes):
            note, value = {"type": "bytes"}, base64.b64encode(value).decode()
        elif isinstance(value, RawArray) or is_array(value):
            array = to_raw(value)
            note, value = {"type": "array", "dtype": array.dtype, "shape": array.shape}, _listed(array)
        else:
            return value
        notes.append({"path": path} | note)
        return value

    return plain(value), notes


def _listed(array: RawArray) -> Any:
    """Nested lists of real numbers, with text for those that JSON lacks, and otherwise its bytes in base64."""
    format, count = _NUMBER_FORMATS.get(array.dtype[1:]), math.prod(array.shape)
    if format and 0 < count * len(array.shape) <= _MOST_LISTED:
        items: list[Any] = list(struct.unpack(f"{array.dtype[0].replace('|', '=')}{count}{format}", array.data))
        if not all(map(math.isfinite, items)):
            items = [item if math.isfinite(item) else str(item) for item in items]
        for length in reversed(array.shape[1:]):
            items = [items[at : at + length] for at in range(0, len(items), length)]
        return items
    return base64.b64encode(array.data).decode()


def files_in(value: Any, notes: list[PartNote]) -> list[str]:
    """What `as_json` put in the places of files."""
    found = []
    for note in notes:
        if note["type"] == "file":
            inner = value
            for step in note["path"]:
                inner = inner[step]
            found.append(inner)
    return found


def save_in(folder: Path, file: File) -> Path:
    """The copy's name has the content's hash in it, so that whoever named the file cannot make it replace another."""
    suffix = safe_suffix(file.name)
    stem = _NOT_KEPT_IN_NAME.sub("_", file.name.removesuffix(suffix))[:40]
    make_folder(folder)
    return file.save(folder / f"{stem}.{file.ref.sha256.hex()[:24]}{suffix}")


def make_folder(folder: Path) -> None:
    """With its parents, and so that it survives a power cut."""
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


def holds_files(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(holds_files, value.values() if isinstance(value, dict) else value))
    return isinstance(value, File)


def content_of(value: Any, place: Callable[[File], str] = lambda file: file.name) -> bytes:
    """Text and bytes as they are, and anything else as a line of JSON."""
    if isinstance(value, str | bytes):
        return value.encode() if isinstance(value, str) else value
    return msgspec.json.encode(as_json(value, place)[0]) + b"\n"


def save(value: Any, path: Path) -> None:
    """As one file, or if there are files inside the value, as a folder with those and `value.json`."""
    if isinstance(value, File):
        value.save(path)
    elif holds_files(value):
        save(content_of(value, lambda file: save_in(path, file).name), path / "value.json")
    elif path.exists() and not path.is_file():
        # A pipe or a device must not be replaced.
        path.write_bytes(content_of(value))
    else:
        with atomic_file(path.resolve(), private=False) as file:
            file.write(content_of(value))
