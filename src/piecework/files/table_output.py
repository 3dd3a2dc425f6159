"""An output that is a CSV or TSV table."""

import asyncio
import csv
import io
import os
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, Final

import msgspec

from piecework.files.journal import Journal, holds_lines
from piecework.files.lines import Line, decode_line, encode_json
from piecework.files.output import Output, dropped_path
from piecework.files.row_index import RowIndex
from piecework.files.spreadsheet import as_cell
from piecework.files.text import BYTE_ORDER_MARK
from piecework.local.atomic import atomic_file, sync_folder, write_file
from piecework.protocol.errors import PieceworkError
from piecework.protocol.files import ref_of

TABLE_SUFFIXES: Final = (".csv", ".tsv", ".tab")

_MOST_COLUMNS: Final = 1000
_BATCH: Final = 200
_REWRITE_S: Final = 10.0
# The longer the table takes to write, the more rarely a run stops to write it.
_RUN_TO_WRITE_RATIO: Final = 50


class TableOutput(Output):
    """The lines are kept in a hidden file beside the table, which is written from them and never read back.

    A spreadsheet changes what it saves, and a cell cannot tell the text 4 from the number.
    """

    def __init__(self, table: Path, index: RowIndex, origin: str, noun: str) -> None:
        self._table, self._noun, self._write_at = table, noun, 0.0
        self._record, self._hash = _hidden(table, "jsonl"), _hidden(table, "sha256")
        self._dropped = table.with_name(f"{table.name}.dropped.jsonl")
        self._has_table = table.exists() and table.stat().st_size > 0
        # Version 0.1 wrote JSON Lines under both names, whatever their ending.
        lines = table if holds_lines(table) else self._record
        aside = dropped_path(table)
        if self._has_table and not lines.exists():
            raise PieceworkError(
                f"{table} is not a table that `piecework map` wrote here, so it is left as it is. Give another output "
                f"with -o. If you moved it, bring its hidden file {self._record.name} too."
            )
        super().__init__(lines, index, origin, aside if holds_lines(aside) else self._dropped)
        self.note_path = _hidden(table, "run")
        self.files = table.with_name(f"{table.name}.files")
        self._starts_afresh = self._hash.exists() and not (self._has_table or self.note_path.exists())

    def load(self) -> None:
        """Deleting a finished table deletes its results, as it does with any other output."""
        self.index.take_lines(self._lines([self.aside] if self._starts_afresh else [self.aside, self.journal]))

    def begin(self) -> None:
        if self.journal.path == self._table:
            # With no hash, a kill before the table is first written does not look like a deletion.
            with closing(Journal(self._record)):
                self._hash.unlink(missing_ok=True)
                self.journal.move_to(self._record)
        if self.aside.path != self._dropped and not self._dropped.exists():
            self.aside.move_to(self._dropped)
        super().begin()
        self._starts_afresh = False

    async def show(self) -> None:
        if (started := time.monotonic()) >= self._write_at:
            await self._write()
            self._write_at = started + max(_REWRITE_S, (time.monotonic() - started) * _RUN_TO_WRITE_RATIO)

    async def finish(self) -> None:
        if self.journal.is_intact():
            await self._write()
        await super().finish()

    async def _write(self) -> None:
        delimiter = self.index.delimiter if self._table.suffix.lower() == ".csv" else "\t"
        rows, new = self._rows(), _hidden(self._table, "new")
        with atomic_file(self._table, private=False, draft=new) as draft:
            # Without the mark, Excel reads the file in the machine's own encoding.
            draft.write(BYTE_ORDER_MARK.encode())
            while batch := list(islice(rows, _BATCH)):
                csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=csv.QUOTE_ALL).writerows(batch)
                draft.write(text.getvalue().encode())
                await asyncio.sleep(0)
            draft.flush()
            written = ref_of(new).sha256
            if self._table.exists():
                os.fchmod(draft.fileno(), self._table.stat().st_mode)
                self._keep_if_edited()
        write_file(self._hash, written)

    def _keep_if_edited(self) -> None:
        found = ref_of(self._table)
        if found.size and not (self._hash.exists() and self._hash.read_bytes() == found.sha256):
            self.edited.append(self._table.with_stem(f"{self._table.stem}.edited-{os.urandom(3).hex()}"))
            self._table.replace(self.edited[-1])
            sync_folder(self._table.parent)

    def _rows(self) -> Iterator[list[str]]:
        fields = self._input_fields()
        names = fields or ["input"]
        ours = ["result", "state", "error", "checked", "cost", self._noun]
        yield list(map(as_cell, names + [_unlike(names, name) for name in ours]))
        for input, offset, size in self.index.rows_and_places():
            row = msgspec.json.decode(input)
            values = list(map(row.get, fields)) if fields else [row]
            values += _outcome(None if offset is None else decode_line(self.journal.read(offset, size)))
            yield [as_cell(_as_text(value)) for value in values]

    def _input_fields(self) -> list[str]:
        """Those of all rows, in the order in which they first appear. Empty unless the rows make a table."""
        fields: dict[str, Any] = {}
        for input, _, _ in self.index.rows_and_places():
            if not input.startswith(b"{") or len(fields) > _MOST_COLUMNS:
                return []
            fields |= msgspec.json.decode(input)
        return list(fields)


def _hidden(table: Path, purpose: str) -> Path:
    return table.with_name(f".{table.name}.{purpose}")


def _unlike(taken: list[str], name: str) -> str:
    return _unlike(taken, f"piecework_{name}") if name in map(str.lower, taken) else name


def _outcome(line: Line | None) -> list[object]:
    if line is None:
        return [None, "unfinished", None, None, None, None]
    result = line.result
    is_array = any(part["type"] == "array" and not part["path"] for part in line.parts or ())
    if line.encoding == "base64" or (is_array and isinstance(result, str)):
        result = f"data:;base64,{result}"
    elif isinstance(result, str):
        # A program ends its output with a newline, which would make a number text.
        result = result.removesuffix("\n").removesuffix("\r")
    return [result, line.state, line.error, line.checked, line.cost, line.id]


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else "" if value is None else encode_json(value).decode()
