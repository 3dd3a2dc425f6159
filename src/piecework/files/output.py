"""The output: a line for each row, and beside it the paid results that no row needs any more."""

import asyncio
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, Final

import msgspec

from piecework.files.journal import Journal
from piecework.files.lines import DISTRUSTED, Line, decode_line, encode_json, ready_for_json
from piecework.files.row_index import RowIndex
from piecework.files.saved_values import files_in, save_in
from piecework.protocol.attachments import unpack
from piecework.protocol.errors import PieceworkError
from piecework.protocol.files import File

_BATCH: Final = 1000


def dropped_path(output: Path) -> Path:
    return output.with_name(f"{output.stem}.dropped{output.suffix}")


class Output:
    """A JSON Lines file. `origin` stands for the market, the kind and the way of checking that made its results."""

    def __init__(self, path: Path, index: RowIndex, origin: str, aside: Path | None = None) -> None:
        self.index = index
        self.origin = origin
        self.journal = Journal(path)
        self.aside = Journal(aside or dropped_path(path))
        self.note_path = self.journal.beside("run")
        # Where the files in results are saved.
        self.files = path.with_name(f"{path.name}.files")
        self.has_saved_files = False
        self.set_aside = 0
        # How many lines went to stdout before their worker was caught lying.
        self.printed_in_error = 0
        # Where lines were written back to, after their file had lost its name.
        self.rescued: list[Path] = []
        # Where a table was moved to, since somebody had changed it.
        self.edited: list[Path] = []

    def close(self) -> None:
        self.journal.close()
        self.aside.close()

    def load(self) -> None:
        """Match what earlier runs wrote to the rows. This changes nothing."""
        self.index.take_lines(self._lines([self.aside, self.journal]))

    def begin(self) -> None:
        self.journal.begin()
        if next(self.index.unused(), None):
            self._tidy()
            self.load()
        while revivable := self.index.revivable():
            rows = [(n, decode_line(self.aside.read(offset, size))) for n, offset, size in revivable]
            self._place(rows, *self._append([line for _, line in rows]))
            for _, line in rows:
                self._take_back(line)

    async def record(self, rows: list[tuple[int, Line]]) -> None:
        """When this returns, the results are on disk."""
        self.require_intact()
        self._place(rows, *await asyncio.to_thread(self._store, [line for _, line in rows]))

    async def show(self) -> None:
        """Pass on what has been recorded, if the user does not read the lines themselves."""

    def require_intact(self) -> None:
        self.journal.require_intact()
        self.aside.require_intact()

    def rescue(self) -> None:
        self.rescued += filter(None, (self.journal.rescue(), self.aside.rescue()))

    async def record_aside(self, lines: list[Line]) -> None:
        """The same, for results that no row needs."""
        await asyncio.to_thread(lambda: self.keep_aside(list(map(encode_json, self._ready(lines)))))
        self.set_aside += len(lines)

    def keep_aside(self, lines: list[bytes]) -> None:
        if lines:
            self.aside.begin()
            self.aside.append(lines)

    def recorded(self, ids: list[int]) -> Iterator[tuple[int, Line, bool]]:
        """Each of these ids that earlier runs wrote a line for, the latest such line, and whether it is safe."""
        for id, (done, aside, offset, size) in self.index.recorded(ids).items():
            line = decode_line((self.aside if aside else self.journal).read(offset, size))
            yield id, line, done or line.state == DISTRUSTED or (aside and not line.is_undecided)

    def distrust(self, workers: Collection[str]) -> list[int]:
        """Mark the results of these workers as no answer to their rows, and keep them aside. Returns the rows."""
        numbers = []
        while found := self.index.done_by(workers):
            rows = [(n, decode_line(self.journal.read(offset, size))) for n, offset, size in found]
            self._mark_distrusted([line for _, line in rows])
            for _, line in rows:
                self._discard(line)
                line.result = line.encoding = line.parts = None
            self._place(rows, *self._append([line for _, line in rows]))
            numbers += [n for n, _ in rows]
        while places := self.index.aside_by(workers):
            self._mark_distrusted([decode_line(self.aside.read(*place)) for place in places])
        return numbers

    def _mark_distrusted(self, lines: list[Line]) -> None:
        for line in lines:
            line.state, line.checked, line.error = DISTRUSTED, False, "its worker was caught lying."
        self.keep_aside(list(map(encode_json, lines)))
        self.index.distrust(line.id for line in lines)

    async def finish(self) -> None:
        """Leave exactly the current rows, in their order."""
        if self.journal.is_intact():
            self._tidy()

    async def payload(self, key: str, input: bytes, packed: bytes | None) -> Any:
        return msgspec.json.decode(input) if packed is None else unpack(packed)

    def _lines(self, journals: list[Journal]) -> Iterator[tuple[str, Line, bool, bool, int, int]]:
        for journal in journals:
            aside = journal is self.aside
            for offset, size, line in journal.scan(is_ours=self.note_path.exists()):
                origin, _, key = line.key.partition(".")
                if origin == self.origin:
                    yield key, line, line.is_done and self._has_result(line, aside), aside, offset, size
                elif not aside:
                    raise PieceworkError(
                        f"{journal.path} holds results of another kind or market, or results that were bought in "
                        "another way (--reward, --price, or --price with --agree). Give another output with -o."
                    )

    def _tidy(self) -> None:
        unused = self.index.unused()
        while batch := list(islice(unused, _BATCH)):
            texts = [(self.journal.read(offset, size), done, kept) for offset, size, done, kept in batch]
            self.keep_aside([text for text, _, kept in texts if not kept])
            self.set_aside += len(batch)
            for text, done, _ in texts:
                if done:
                    self._put_away(decode_line(text))
        self.journal.keep_only((offset, size) for _, _, offset, size in self.index.in_order())

    def _store(self, lines: list[Line]) -> tuple[int, list[bytes]]:
        return self._append(self._ready(lines))

    def _ready(self, lines: list[Line]) -> list[Line]:
        place = self._save
        return [ready_for_json(line, place) for line in lines]

    def _save(self, file: File) -> str:
        """Returns the copy's path from the output's folder, so that the two can be moved together."""
        self.has_saved_files = True
        return f"{self.files.name}/{save_in(self.files, file).name}"

    def _append(self, lines: list[Line]) -> tuple[int, list[bytes]]:
        texts = [encode_json(line) for line in lines]
        return self.journal.append(texts), texts

    def _place(self, rows: list[tuple[int, Line]], offset: int, texts: list[bytes]) -> None:
        places = []
        for (n, line), text in zip(rows, texts, strict=True):
            places.append((n, line.id, int(line.is_done), offset, len(text), line.cost, line.worker))
            offset += len(text) + 1
        self.index.place(places)

    # For an output whose results are not in its lines

    def _has_result(self, line: Line, aside: bool) -> bool:
        return not line.parts or all((self.files.parent / path).is_file() for path in files_in(line.result, line.parts))

    def _put_away(self, line: Line) -> None:
        """Follow a line that has been set aside."""

    def _discard(self, line: Line) -> None:
        """Follow a line that is never to come back."""

    def _take_back(self, line: Line) -> None:
        """Follow a line that has come back from there."""


class Printed(Output):
    """Stdout. A pipe cannot be synced or read again, so a file stands behind it until every row is done and printed."""

    def __init__(self, path: Path, index: RowIndex, origin: str, print_lines: Callable[[list[bytes]], None]) -> None:
        super().__init__(path, index, origin)
        self._print_lines = print_lines
        self._printed = self._fresh_from = 0
        self._to_redo: set[int] = set()
        self._is_broken = False

    def distrust(self, workers: Collection[str]) -> list[int]:
        rows = super().distrust(workers)
        self._to_redo.update(rows)
        self.printed_in_error += sum(n <= self._printed for n in rows)
        return rows

    def begin(self) -> None:
        super().begin()
        self._fresh_from = self.journal.end

    def _save(self, file: File) -> str:
        return str(self.files.parent / super()._save(file))

    async def show(self) -> None:
        await self._print(to_the_end=False)

    async def finish(self) -> None:
        if not self._is_broken and self.journal.is_intact():
            await self._print(to_the_end=True)
            is_needed = 0 < self.index.count(done=True) < self.index.rows or self.note_path.exists()
            if not (is_needed or self.printed_in_error):
                self.journal.path.unlink()

    async def _print(self, *, to_the_end: bool) -> None:
        while texts := list(islice(self._next_lines(to_the_end), _BATCH)):
            self._is_broken = True
            await asyncio.to_thread(self._print_lines, texts)
            self._is_broken = False

    def _next_lines(self, to_the_end: bool) -> Iterator[bytes]:
        held = 0
        for n, done, offset, size in self.index.in_order(self._printed):
            # A failure from an earlier run is about to be replaced.
            is_next = n == self._printed + 1 and (done or offset >= self._fresh_from) and n not in self._to_redo
            if held > 1 << 20 or not (is_next or to_the_end):
                return
            self._printed, held = n, held + size
            yield self.journal.read(offset, size)
