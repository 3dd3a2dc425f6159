"""A file of result lines that one process at a time adds to, and that survives a kill at any moment."""

import fcntl
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Final

import msgspec

from piecework.files.lines import Line, decode_line
from piecework.local.atomic import atomic_file, sync_folder
from piecework.protocol.errors import PieceworkError
from piecework.protocol.limits import MIB

_LINE_START: Final = b'{"input":'


class Journal:
    """Nothing is made or changed on disk before `begin` or `move_to`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # Where the last whole line ends, once `scan` has run.
        self.end = 0
        self._file: BinaryIO | None = None
        self._has_begun = False
        with suppress(FileNotFoundError):
            self._file = self._locked("r+b")

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def beside(self, purpose: str) -> Path:
        return self.path.with_name(f".{self.path.name}.{purpose}")

    def move_to(self, path: Path) -> None:
        self.require_intact()
        self.path = self.path.replace(path)
        sync_folder(path.parent)

    def scan(self, *, is_ours: bool) -> Iterator[tuple[int, int, Line]]:
        """Each line with its offset and size. `is_ours` vouches for a file that holds nothing but a torn line."""
        self.end = 0
        if self._file is None:
            return
        self._file.seek(0)
        for number, text in enumerate(self._file, 1):
            if content := text.rstrip():
                try:
                    line = decode_line(content)
                except (msgspec.DecodeError, UnicodeDecodeError):
                    if is_ours and _is_torn(text):
                        return
                    raise PieceworkError(
                        f"line {number} of {self.path} is not a line that `piecework map` wrote, so the file is left "
                        "as it is. Give another output with -o, or move this one away."
                    ) from None
                is_ours = True
                yield self.end, len(content), line
            self.end += len(text)

    def begin(self) -> None:
        """Make the file, or cut off a torn last line."""
        if self._file is None:
            try:
                self._file = self._locked("x+b")
            except FileExistsError:
                raise self._in_use() from None
            sync_folder(self.path.parent)
        self.require_intact()
        self._file.truncate(self.end)
        self._has_begun = True
        if self.end and self.read(self.end - 1, 1) != b"\n":
            self.append([b""])
        # A run that was killed may have written lines that it never synced.
        os.fsync(self._file.fileno())

    def append(self, lines: list[bytes]) -> int:
        """Add lines and sync them. Returns the offset of the first."""
        assert self._file is not None
        self.require_intact()
        start, text = self.end, b"\n".join([*lines, b""])
        while self.end - start < len(text):
            self.end += os.pwrite(self._file.fileno(), memoryview(text)[self.end - start :], self.end)
        os.fsync(self._file.fileno())
        self.require_intact()
        return start

    def require_intact(self) -> None:
        """An open file takes writes even after it is deleted, so a sync alone does not make a result safe."""
        if self._has_lost_its_name():
            raise PieceworkError(f"{self.path} was deleted, moved or replaced during the run, so the run stopped.")
        if not self.is_intact():
            raise PieceworkError(f"another program changed {self.path} during the run, so the run stopped.")

    def is_intact(self) -> bool:
        return self._file is None or not self._has_begun or os.fstat(self._file.fileno()).st_size == self.end

    def _has_lost_its_name(self) -> bool:
        return self._file is not None and not _is_at(self._file, self.path)

    def rescue(self) -> Path | None:
        """If the file has lost its name, write its lines back, or beside whatever has the name now. Returns where."""
        if not self._has_lost_its_name():
            return None
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if os.path.lexists(self.path):
            self.path = self.path.with_stem(f"{self.path.stem}.rescued-{os.urandom(3).hex()}")
        self._replace_with(self.read(at, min(MIB, self.end - at)) for at in range(0, self.end, MIB))
        return self.path

    def read(self, offset: int, size: int) -> bytes:
        assert self._file is not None
        return os.pread(self._file.fileno(), size, offset)

    def keep_only(self, places: Iterable[tuple[int, int]]) -> None:
        """Replace the file, in one step, with the lines at these offsets and of these sizes."""
        self._replace_with(self.read(offset, size) + b"\n" for offset, size in _joined(places))

    def _replace_with(self, pieces: Iterable[bytes]) -> None:
        assert self._file is not None
        with atomic_file(self.path, draft=self.beside("new")) as draft:
            # The draft is locked before it takes the name, so that the name is never free.
            fcntl.flock(draft, fcntl.LOCK_EX)
            os.fchmod(draft.fileno(), stat.S_IMODE(os.fstat(self._file.fileno()).st_mode))
            draft.writelines(pieces)
            end, descriptor = draft.tell(), os.dup(draft.fileno())
        self.close()
        self._file, self.end = os.fdopen(descriptor, "r+b"), end

    def _locked(self, mode: str) -> BinaryIO:
        file: BinaryIO = self.path.open(mode)  # type: ignore[assignment]
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if _is_at(file, self.path):
                return file
        file.close()
        raise self._in_use()

    def _in_use(self) -> PieceworkError:
        return PieceworkError(f"another `piecework map` is writing {self.path}. Wait for it, or give another -o.")


def holds_lines(path: Path) -> bool:
    with suppress(FileNotFoundError), path.open("rb") as file:
        return file.read(len(_LINE_START)) == _LINE_START
    return False


def _is_at(file: BinaryIO, path: Path) -> bool:
    with suppress(FileNotFoundError, NotADirectoryError):
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    return False


def _joined(places: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Lines that follow each other in the file, as one place."""
    start = end = 0
    for offset, size in places:
        if not end or offset != end + 1 or end - start > MIB:
            if end:
                yield start, end - start
            start = offset
        end = offset + size
    if end:
        yield start, end - start


def _is_torn(text: bytes) -> bool:
    """Whether it is the beginning of a line. After a power cut, what was not synced can read as zeros."""
    return not text.endswith(b"\n") and _LINE_START.startswith(text[: len(_LINE_START)].rstrip(b"\0"))
