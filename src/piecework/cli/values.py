"""Payloads and results, between the command line and the market."""

import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Final

import msgspec
from cyclopts import Parameter

from piecework.cli.output import json_text, safe, say
from piecework.files.saved_values import as_json, holds_files, save
from piecework.files.sent_files import bytes_or_file
from piecework.protocol.errors import PieceworkError, Refused, UsageError
from piecework.protocol.files import File
from piecework.protocol.parts import MAX_STORED_JSON_BYTES

_PREVIEW_CHARS: Final = 2000


def _require_folder(_: object, path: Path | None) -> None:
    if path is not None and not path.parent.is_dir():
        raise ValueError(f"There is no folder {path.parent}.")


FileName = Annotated[Path, Parameter(allow_leading_hyphen=True)]
SaveTo = Annotated[
    Path | None,
    Parameter(
        name=["--output", "-o"],
        metavar="PATH",
        validator=_require_folder,
        help="Save it to this file instead of printing it. JSON with files inside it becomes a folder.",
    ),
]


def read_value(text: str | None, file: Path | None, *, is_json: bool, as_file: bool = False) -> Any:
    """Text from the command line or the content of a file, or with `is_json`, what either holds."""
    if text is not None and file is not None:
        raise UsageError("give either the text or --file, not both.")
    if as_file and (file is None or is_json):
        raise UsageError("--as-file goes with --file, and not with JSON. For a file inside JSON, give --attach.")
    given = text if file is None else bytes_or_file(file, as_file=as_file)
    if not is_json:
        return given
    if given is None:
        raise UsageError("there is no JSON to read. Give it as an argument or with --file.")
    if isinstance(given, File):
        if given.size > MAX_STORED_JSON_BYTES:
            raise Refused("too_large", f"{file} is too large to be read as JSON. Send it with --file alone.")
        given = Path(given).read_bytes()
    try:
        return msgspec.json.decode(given if isinstance(given, str) else given.decode("utf-8-sig"))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Refused("invalid", f"{file or 'the argument'} is not JSON: {error}.") from None


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class PayloadSource:
    file: FileName | None = None
    """Send this file as the payload: as bytes up to 8 MiB, and as a `File` above that. `-` reads stdin."""

    as_file: bool = False
    """Send --file as a `File` with its name, whatever its size."""

    payload_json: bool = False
    """Read the payload, or the file, as JSON."""

    attach: Annotated[tuple[str, ...], Parameter(metavar="FIELD=FILE")] = ()
    """Put a file of any size into this field of a JSON object. Give it again for each."""

    def read(self, text: str | None) -> Any:
        value = read_value(text, self.file, is_json=self.payload_json, as_file=self.as_file)
        if self.attach and not isinstance(value := {} if value is None else value, dict):
            raise UsageError("--attach adds to a JSON object. Give one with --payload-json, or no other payload.")
        for field, _, path in (each.partition("=") for each in self.attach):
            if not (field and path) or field in value:
                raise UsageError("write each --attach like video=in.mp4, with a field that the payload does not have.")
            value[field] = bytes_or_file(Path(path), as_file=True)
        return value


TEXT_PAYLOAD: Final = PayloadSource()


def write_value(value: Any, command: str, output: Path | None = None) -> None:
    """Text, bytes and a file exactly as they are, unless stdout is a terminal. `command` would write it again."""
    if output is not None:
        try:
            save(value, output)
        except OSError as error:
            raise PieceworkError(f"cannot write {output}: {error.strerror}. Save it with: {command} -o PATH") from None
        return
    sys.stdout.flush()
    if not isinstance(value, str | bytes | File):
        print(json_text(as_json(value, _name)[0]))
        if holds_files(value):
            say(f"It holds files. Save them with: {command} -o FOLDER")
    elif sys.stdout.isatty():
        if isinstance(value, str):
            print(safe(value.replace("\r\n", "\n").removesuffix("\n"), lines=True))
        else:
            size = value.size if isinstance(value, File) else len(value)
            say(f"It is {size:,} bytes, which a terminal cannot show. Save them with: {command} > FILE")
    elif isinstance(value, File):
        with value.open() as content:
            shutil.copyfileobj(content, sys.stdout.buffer)
    else:
        sys.stdout.buffer.write(value.encode() if isinstance(value, str) else value)
    sys.stdout.flush()


def _name(file: File) -> str:
    return file.name


def value_json(name: str, value: Any) -> dict[str, Any]:
    """`value` under `name`, with its type beside it, and notes on what JSON cannot hold."""
    plain, parts = as_json(value, _name)
    if isinstance(value, str | bytes):
        return {name: plain, f"{name}_type": "text" if isinstance(value, str) else "bytes"}
    fields = {name: plain, f"{name}_type": "file" if isinstance(value, File) else "json"}
    return fields | ({f"{name}_parts": parts} if parts else {})


def preview(value: Any, chars: int = _PREVIEW_CHARS) -> str:
    if isinstance(value, bytes):
        return f"({len(value):,} bytes)"
    plain, _ = as_json(value, lambda file: f"(the file {file.name}, {file.size:,} bytes)")
    text = plain if isinstance(value, str | File) else json_text(plain)
    return text if len(text) <= chars else f"{text[:chars]}… ({len(text):,} characters in all)"
