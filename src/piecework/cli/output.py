"""Data for stdout and messages for stderr. Nothing here reads markup or lets a terminal escape through."""

import json
import sys
from collections.abc import Collection, Iterable, Sequence

from piecework.protocol.text import UNSEEN_IN_TEXT, visible


def safe(text: object, *, lines: bool = False) -> str:
    return visible(str(text), lines=lines)


def quoted(text: str) -> str:
    """Another's text, behind a bar that keeps its lines from passing as the command's own."""
    return "\n".join(f"  | {line}" for line in safe(text, lines=True).removesuffix("\n").split("\n"))


def say(message: object) -> None:
    """Progress or advice, on stderr."""
    print(safe(message, lines=True), file=sys.stderr, flush=True)


def complain(message: object) -> None:
    say("error: " + str(message).replace("\n", "\n       "))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def json_text(value: object, indent: int | None = None) -> str:
    text = json.dumps(value, ensure_ascii=False, indent=indent)
    return UNSEEN_IN_TEXT.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def print_json(value: object) -> None:
    print(json_text(value, indent=2))


class JsonArray:
    """An array with an item on each line, written as the items come."""

    def __init__(self) -> None:
        self._is_empty = True

    def add(self, item: object) -> None:
        sys.stdout.write(f"{'[' if self._is_empty else ','}\n  {json_text(item)}")
        self._is_empty = False

    def close(self) -> None:
        print("[]" if self._is_empty else "\n]")


def print_json_array(items: Iterable[object]) -> None:
    array = JsonArray()
    for item in items:
        array.add(item)
    array.close()


class Table:
    """Plain columns, printed a page at a time. They widen when a page needs it, and no cell is ever cut."""

    def __init__(self, headers: Sequence[str], right: Collection[str] = ()) -> None:
        self._headers = headers
        self._flush_right = [header in right for header in headers]
        self._widths = [0] * len(headers)
        self.rows = 0

    def print(self, rows: Iterable[Sequence[object]]) -> None:
        lines = [["" if cell is None else safe(cell) for cell in row] for row in rows]
        if not lines:
            return
        is_first, self.rows = not self.rows, self.rows + len(lines)
        if is_first and any(self._headers):
            lines.insert(0, [header.upper() for header in self._headers])
        columns = zip(self._widths, zip(*lines, strict=True), strict=True)
        self._widths = [max(width, *map(len, cells)) for width, cells in columns]
        layout = "  ".join(
            f"{{:{'>' if right else '<'}{width}}}" for right, width in zip(self._flush_right, self._widths, strict=True)
        )
        sys.stdout.write("".join(f"{layout.format(*line).rstrip()}\n" for line in lines))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], *, right: Collection[str] = ()) -> None:
    """`right` names the columns of numbers. With no rows it prints nothing."""
    Table(headers, right).print(rows)


def print_fields(fields: dict[str, object]) -> None:
    """Names and values side by side, without those that are None."""
    print_table(("", ""), [(name, value) for name, value in fields.items() if value is not None])
