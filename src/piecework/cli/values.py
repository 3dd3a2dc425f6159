"""Payloads and results, between the command line and the market."""

import base64
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Final

import msgspec
from cyclopts import Parameter

from piecework.cli.output import json_text, safe, say
from piecework.protocol.errors import Refused, UsageError
from piecework.protocol.limits import MAX_ATTACHMENT_BYTES

_PREVIEW_CHARS: Final = 2000

File = Annotated[Path, Parameter(allow_leading_hyphen=True)]


def read_value(text: str | None, file: Path | None, *, is_json: bool) -> Any:
    """Text from the command line or the bytes of a file, or with `is_json`, what either holds."""
    if text is not None and file is not None:
        raise UsageError("give either the text or --file, not both.")
    given = text if file is None else _read_file(file)
    if not is_json:
        return given
    if given is None:
        raise UsageError("there is no JSON to read. Give it as an argument or with --file.")
    try:
        return msgspec.json.decode(given if isinstance(given, str) else given.decode("utf-8-sig"))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Refused("invalid", f"{file or 'the argument'} is not JSON: {error}.") from None


def _read_file(file: Path) -> bytes:
    with nullcontext(sys.stdin.buffer) if str(file) == "-" else file.open("rb") as stream:
        content = stream.read(MAX_ATTACHMENT_BYTES + 1)
    if len(content) > MAX_ATTACHMENT_BYTES:
        raise Refused("too_large", f"{file} is over the limit of 8 MiB. Put it elsewhere, and send its URL and hash.")
    return content


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class PayloadSource:
    file: File | None = None
    """Send this file's bytes as the payload. `-` reads stdin."""

    payload_json: bool = False
    """Read the payload, or the file, as JSON."""

    def read(self, text: str | None) -> Any:
        return read_value(text, self.file, is_json=self.payload_json)


TEXT_PAYLOAD: Final = PayloadSource()


def write_value(value: Any, command: str) -> None:
    """Text and bytes exactly as they are, unless stdout is a terminal. `command` would write it again."""
    if not isinstance(value, str | bytes):
        print(json_text(value))
    elif not sys.stdout.isatty():
        sys.stdout.flush()
        sys.stdout.buffer.write(value.encode() if isinstance(value, str) else value)
    elif isinstance(value, str):
        print(safe(value.replace("\r\n", "\n").removesuffix("\n"), lines=True))
    else:
        say(f"It is {len(value):,} bytes, which a terminal cannot show. Save them with: {command} > FILE")
    sys.stdout.flush()


def value_json(name: str, value: Any) -> dict[str, Any]:
    """`value` under `name`, with its type beside it, because bytes go as base64."""
    if isinstance(value, bytes):
        return {name: base64.b64encode(value).decode(), f"{name}_type": "bytes"}
    return {name: value, f"{name}_type": "text" if isinstance(value, str) else "json"}


def preview(value: Any, chars: int = _PREVIEW_CHARS) -> str:
    if isinstance(value, bytes):
        return f"({len(value):,} bytes)"
    text = value if isinstance(value, str) else json_text(value)
    return text if len(text) <= chars else f"{text[:chars]}… ({len(text):,} characters in all)"
