"""JSON Lines and JSON arrays. A value that would not reach the worker as it was written is refused."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal, DecimalException
from typing import Any, Final, NoReturn

from piecework.files.text import BYTE_ORDER_MARK, END_OF_FILE_MARK, LONGEST_ROW, TOO_LONG, BadRow, Row, Text

_CHUNK: Final = 1 << 16
_SPACE: Final = re.compile(f"[ \t\n{BYTE_ORDER_MARK}{END_OF_FILE_MARK}]*")
# Longer than any word or escape, so that a value or an error this far from the end of a chunk is not due to the cut.
_MARGIN: Final = 16


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {name!r} more than once. Remove or rename one")
    return fields


def _float(text: str) -> float:
    number = float(text)
    if repr(number) != text and not _is_written_as(number, text):
        raise ValueError(f"the number {text[:50]} would become {number}. Put it in quotes, to send it as text")
    return number


def _is_written_as(number: float, text: str) -> bool:
    """Whether `text` is `number`, to as many digits as it has."""
    try:
        written = Decimal(text)
    except DecimalException:
        return False
    digits = len(written.as_tuple().digits)
    return written in (Decimal(repr(number)), Decimal(f"{number:.{digits - 1}e}"))


def _constant(word: str) -> NoReturn:
    raise ValueError(f"JSON has no {word}. Write null, or put it in quotes")


_DECODER: Final = json.JSONDecoder(object_pairs_hook=_object, parse_float=_float, parse_constant=_constant)


def _problem(error: ValueError | RecursionError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"this is not JSON ({error.msg.removesuffix(' at')} at {error.doc[error.pos : error.pos + 20]!r})."
    return "the JSON nests too deeply." if isinstance(error, RecursionError) else f"{error}."


def json_lines(text: Text) -> Iterator[Row]:
    decode = _DECODER.decode
    for number, line in enumerate(text, 1):
        if line.strip():
            try:
                value = decode(line)
            except json.JSONDecodeError as error:
                hint = "Each line must hold one whole value. For other input, give --format json, csv, tsv or lines."
                raise BadRow(number, f"{_problem(error)} {hint}") from None
            except (ValueError, RecursionError) as error:
                raise BadRow(number, _problem(error)) from None
            yield number, value


def json_array(text: Text) -> Iterator[Row]:
    cursor = _Cursor(text)
    if not cursor.peek():
        return
    if not cursor.take("["):
        raise BadRow(
            cursor.line,
            "the JSON is not an array of rows. If it has one value on each line, give --format jsonl. If the rows are "
            "inside an object, take them out first, as with: jq .rows",
        )
    if not cursor.take("]"):
        yield cursor.row()
        while cursor.take(","):
            yield cursor.row()
        if not cursor.take("]"):
            raise BadRow(
                cursor.line, f"expected a comma or ], not {repr(cursor.peek()) if cursor.peek() else 'the end'}."
            )
    if cursor.peek():
        raise BadRow(cursor.line, "more follows the array. If each line is a row, give --format jsonl.")


class _Cursor:
    """Holds one element of an array at a time, and knows its line, which streaming parsers do not."""

    def __init__(self, text: Text) -> None:
        self._text = text
        self._buffer, self._at = "", 0
        self.line = 1

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            space = _SPACE.match(self._buffer, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def row(self) -> Row:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos + _MARGIN > len(self._buffer)
                if not (cut and self._read_more()):
                    raise BadRow(self.line + error.doc.count("\n", self._at, error.pos), _problem(error)) from None
            except (ValueError, RecursionError) as error:
                # The first digits of a number can be refused where all of them are not.
                if not (self._buffer[-1] in "0123456789.eE+-" and self._read_more()):
                    raise BadRow(self.line, _problem(error)) from None
            else:
                if end + _MARGIN <= len(self._buffer) or not self._read_more():
                    line = self.line
                    self._advance(end)
                    return line, value

    def _advance(self, to: int) -> None:
        self.line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        held = len(self._buffer) - self._at
        if held >= LONGEST_ROW:
            raise BadRow(self.line, TOO_LONG)
        if more := self._text.read(max(_CHUNK, held)):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)
