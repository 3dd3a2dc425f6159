"""A user's input as lines of text, and the error that names one of them."""

import codecs
import gzip
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader, TextIOWrapper
from pathlib import Path
from typing import Any, Final, Literal, TextIO

from piecework.protocol.errors import PieceworkError, UsageError
from piecework.protocol.limits import MAX_ATTACHMENT_BYTES

Format = Literal["jsonl", "json", "csv", "tsv", "lines", "xlsx", "parquet"]
# The line on which a row starts, and its payload.
Row = tuple[int, Any]

STDIN: Final = Path("-")
BYTE_ORDER_MARK: Final = "\ufeff"
END_OF_FILE_MARK: Final = "\x1a"
# Escapes and indentation make a row longer in a file than it is as a payload.
LONGEST_ROW: Final = 4 * MAX_ATTACHMENT_BYTES
TOO_LONG: Final = "the row is over the limit of 8 MiB for a row. Save such data as files, and map over their folder."

# A byte that the encoding does not have arrives as one of these surrogates.
_NOT_TEXT: Final = re.compile("[\0\udc80-\udcff]")
_END_OF_FILE: Final = re.compile(f"(?<!{END_OF_FILE_MARK}){END_OF_FILE_MARK}++\\s*+$")


class BadRow(PieceworkError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")
        self.line, self.problem = line, problem


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What the user has said about the input. What is None is taken from the file, if that leaves no doubt."""

    format: Format | None = None
    encoding: str = "utf-8"
    delimiter: str | None = None
    header_line: int | None = None
    columns: str | None = None
    no_quotes: bool = False
    sheet: str | None = None


class Text:
    """Decoded text, without byte-order marks or the Ctrl-Z with which some Windows programs end a file."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._line = 1

    def __iter__(self) -> Iterator[str]:
        following = self._stream.readline(LONGEST_ROW)
        while line := self._checked(following):
            if len(line) == LONGEST_ROW:
                raise BadRow(self._line, TOO_LONG)
            self._line += 1
            if not (following := self._stream.readline(LONGEST_ROW)):
                line = _END_OF_FILE.sub("", line) if END_OF_FILE_MARK in line else line
            # Files that were joined end to end have a mark at each seam.
            yield line.lstrip(BYTE_ORDER_MARK)

    def read(self, count: int) -> str:
        chunk = self._checked(self._stream.read(count))
        self._line += chunk.count("\n")
        return chunk

    def _checked(self, text: str) -> str:
        if ("\0" in text or not text.isascii()) and (found := _NOT_TEXT.search(text)):
            raise BadRow(
                self._line + text.count("\n", 0, found.start()),
                f"the byte 0x{ord(found[0]) & 0xFF:02x} is not {self._stream.encoding} text. Save the file as UTF-8, "
                "or name its encoding: --encoding cp1252 for Excel's plain CSV in Western Europe and the Americas, "
                '--encoding utf-16 for what Windows calls "Unicode".',
            )
        return text


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


@contextmanager
def open_bytes(path: Path) -> Iterator[BufferedReader]:
    with open(sys.stdin.fileno() if path == STDIN else path, "rb", closefd=path != STDIN) as file:
        try:
            yield BufferedReader(gzip.GzipFile(fileobj=file)) if is_compressed(path) else file
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise PieceworkError(f"{path} is not a whole gzip file ({error}). Fetch or compress it again.") from None


@contextmanager
def open_text(path: Path, encoding: str, *, keep_line_ends: bool) -> Iterator[Text]:
    """Without `keep_line_ends`, every line ends in a newline."""
    try:
        "".encode(encoding)
    except LookupError:
        raise UsageError(f"there is no text encoding {encoding!r}. Common ones: utf-8, utf-16, cp1252.") from None
    newline = "" if keep_line_ends else None
    with (
        open_bytes(path) as raw,
        TextIOWrapper(raw, encoding=encoding, errors="surrogateescape", newline=newline) as stream,
    ):
        if raw.peek().startswith(codecs.BOM_UTF8) and not codecs.lookup(encoding).name.startswith("utf-8"):
            raise BadRow(1, f"it begins with UTF-8's byte-order mark, so it is not {encoding}. Leave out --encoding.")
        try:
            yield Text(stream)
        except UnicodeError as error:
            raise PieceworkError(f"this is not {encoding} text ({error}). Give another --encoding.") from None
