"""A folder as input: each file is a payload, and its result has the same name in another folder."""

import asyncio
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final

import msgspec

from piecework.files.lines import Line, encode_json, fingerprint
from piecework.files.output import Output
from piecework.files.row_index import Checked, RowIndex
from piecework.files.saved_values import content_of, holds_files, make_folder, save
from piecework.files.sent_files import bytes_or_file
from piecework.local.atomic import atomic_file, sync_folder
from piecework.protocol.errors import PieceworkError
from piecework.protocol.files import File

_RECORDS: Final = ".piecework"
_LEFT_BY_WINDOWS: Final = ("thumbs.db", "desktop.ini")


def folder_rows(root: Path) -> Iterator[Checked]:
    """The key of each file, and its name as JSON."""
    for path in _files(root):
        name = path.relative_to(root).as_posix()
        try:
            input = encode_json(name)
        except UnicodeEncodeError:
            raise PieceworkError(f"the name {os.fsencode(name)!r} is not UTF-8. Rename the file.") from None
        yield _key(input, bytes_or_file(path)), input, None


def _files(folder: Path) -> Iterator[Path]:
    for name in sorted(os.listdir(folder)):  # noqa: PTH208 (names take less memory than paths)
        path = folder / name
        if name.startswith(".") or name.lower() in _LEFT_BY_WINDOWS:
            continue
        if path.is_symlink() or not (path.is_dir() or path.is_file()):
            # A link could send a file from anywhere on this machine to a stranger.
            raise PieceworkError(f"{path} is a link or a device. Put a copy of the file there, or move it away.")
        yield from _files(path) if path.is_dir() else (path,)


def _key(input: bytes, content: bytes | File) -> str:
    return fingerprint(input + content if isinstance(content, bytes) else b"file " + input + content.ref.sha256)


class Folder(Output):
    """The lines are kept in a hidden folder among the results, and say which input each file answers."""

    def __init__(self, source: Path, root: Path, index: RowIndex, origin: str, as_files: bool) -> None:
        self._as_files = as_files
        self._source, self._root, self._records = source, root, root / _RECORDS
        if root.exists() and not (root.is_dir() and (self._records.is_dir() or not any(root.iterdir()))):
            raise PieceworkError(
                f"{root} is not a folder that `piecework map` made, so it is left as it is. "
                "Give a new or empty folder with -o."
            )
        super().__init__(self._records / "results.jsonl", index, origin)

    def begin(self) -> None:
        make_folder(self._records)
        super().begin()

    async def payload(self, key: str, input: bytes, packed: bytes | None) -> Any:
        path = self._source / msgspec.json.decode(input, type=str)
        content = bytes_or_file(path)
        if isinstance(content, File):
            content = await asyncio.to_thread(content.as_it_is_now)
        if _key(input, content) != key:
            raise PieceworkError(f"{path} has changed since it was checked. Run the command again.")
        return File(path) if self._as_files else content

    def _store(self, lines: list[Line]) -> tuple[int, list[bytes]]:
        folders = set()
        for line in lines:
            if line.is_done:
                folders.add(self._write(line).parent)
                line.result, line.parts = _name(line), None
        for folder in folders:
            sync_folder(folder)
        return super()._store(lines)

    def _write(self, line: Line) -> Path:
        if line.parts is not None and holds_files(line.result):
            shutil.rmtree(drafts := self._records / "drafts", ignore_errors=True)
            make_folder(drafts)
            save(line.result, drafts / "result")
            return (drafts / "result").replace(self._vacated(line, line.result))
        target = self._vacated(line, content := content_of(line.result))
        with atomic_file(target, private=False, draft=self._records / "draft", sync_name=False) as file:
            file.write(content)
        return target

    def _vacated(self, line: Line, result: object = None) -> Path:
        """Where a result goes. Anything else that is there is moved, never overwritten."""
        target = self._root / _name(line)
        if target.exists() and not (target.is_file() and _holds(target, result)):
            _move(target, self._records / "dropped" / os.urandom(6).hex() / _name(line))
        make_folder(target.parent)
        return target

    def _away(self, line: Line) -> Path:
        return self._records / "dropped" / fingerprint(line.key.encode()) / _name(line)

    def _has_result(self, line: Line, aside: bool) -> bool:
        if bytes(line.input) == b"null":
            # Its file was gone before the result came, so its name is not known.
            return False
        is_away = self._away(line).exists()
        return is_away if aside else not is_away and (self._root / _name(line)).exists()

    def _put_away(self, line: Line) -> None:
        _move(path := self._root / _name(line), self._away(line))
        while (path := path.parent) != self._root and not any(path.iterdir()):
            path.rmdir()

    def _discard(self, line: Line) -> None:
        self._vacated(line)

    def _take_back(self, line: Line) -> None:
        _move(self._away(line), self._vacated(line))


def _name(line: Line) -> str:
    name = msgspec.json.decode(line.input)
    if not isinstance(name, str) or any(not part or part.startswith(".") for part in name.split("/")):
        raise PieceworkError(f"the output's records name {name!r}, which is not a file in it. Give another -o.")
    return name


def _holds(path: Path, result: object) -> bool:
    if isinstance(result, bytes):
        return path.stat().st_size == len(result) and path.read_bytes() == result
    return File(path) == result


def _move(path: Path, target: Path) -> None:
    make_folder(target.parent)
    path.replace(target)
    sync_folder(target.parent)
