"""A file in a payload or a result. The attachment has its name, size and hash, and its content travels apart."""

import hashlib
import os
import re
import shutil
import stat
import time
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, Final, NamedTuple

from piecework.protocol.errors import PieceworkError, Refused
from piecework.protocol.text import UNSEEN_IN_TEXT

_MAX_NAME_BYTES: Final = 255
_NOT_IN_NAME: Final = re.compile(rf"[/\\\t\n]|{UNSEEN_IN_TEXT.pattern}")
_SAFE_SUFFIX: Final = re.compile(r"(?:\.tar)?\.[A-Za-z0-9]{1,10}\Z")
_SECOND_NS: Final = 10**9


class FileRef(NamedTuple):
    """A content, by its plain SHA-256 and its length."""

    sha256: bytes
    size: int


# Gives the local copy of a content, checked against its hash. It also gets the name that the sender gave the file.
FindFile = Callable[[FileRef, str], Path]


class File:
    """A file of any size, as a payload or a result or inside one. Two are equal if their contents are.

    The other side sees `name`, which is by default the last part of `path`.
    """

    # Whether its path has been handed out, so that its content may have been changed in place.
    _is_exposed = False
    is_from_market = False

    def __init__(self, path: str | os.PathLike[str], name: str | None = None) -> None:
        where = Path(path).absolute()
        self.name = _NOT_IN_NAME.sub("_", where.name) if name is None else name
        if name is not None and not is_plain_name(name):
            raise Refused("invalid", f"{name!r} cannot name a file. Give up to 255 bytes, with no slash or control.")
        self.locate: Callable[[], Path] = lambda: where
        self._ref: FileRef | None = None

    @classmethod
    def known(cls, ref: FileRef, name: str, locate: Callable[[], Path], *, is_from_market: bool = False) -> "File":
        """A file whose hash is settled. `locate` is called only when the content is needed."""
        file = cls.__new__(cls)
        file.name, file._ref, file.locate, file.is_from_market = name, ref, locate, is_from_market
        return file

    @property
    def ref(self) -> FileRef:
        return self._ref or ref_of(self.locate())

    def as_it_is_now(self) -> "File":
        """The same file, with a hash that no later change affects."""
        ref = ref_of(self.locate()) if self._is_exposed else self.ref
        return File.known(ref, self.name, self.locate, is_from_market=self.is_from_market)

    def require_unchanged(self) -> None:
        """For a file that was sent. This may read all of it."""
        path = self.locate()
        if not path.exists() or ref_of(path) != self.ref:
            raise PieceworkError(f"{path} has been changed or removed since it was sent.")

    @property
    def size(self) -> int:
        return self._ref.size if self._ref else self.locate().stat().st_size

    def open(self) -> BinaryIO:
        """The content, to read as bytes."""
        return self.locate().open("rb")

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Copy the content to `path`. The copy is never there in part, and survives a power cut."""
        source, given = self.locate(), Path(path)
        if given.exists() and not given.is_file():
            # A pipe or a device must not be replaced. A folder raises here, so that `name` chooses nothing.
            with self.open() as content, given.open("wb") as stream:
                shutil.copyfileobj(content, stream)
            return given
        target = given.resolve()
        draft = target.with_name(f".{os.urandom(6).hex()}.part")
        try:
            shutil.copyfile(source, draft)
            if target.exists():
                shutil.copymode(target, draft)
            _sync(draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
        _sync(target.parent)
        return given

    def __fspath__(self) -> str:
        self._is_exposed = True
        return str(self.locate())

    # As for a `Path`, so that it can go into a command line or an f-string.
    __str__ = __fspath__

    def __eq__(self, other: object) -> bool:
        return self.ref == other.ref if isinstance(other, File) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.ref)

    def __repr__(self) -> str:
        content = f", {self._ref.size:,} bytes, sha256 {self._ref.sha256.hex()[:12]}" if self._ref else ""
        return f"<File {self.name!r}{content}>"

    def __deepcopy__(self, memo: object) -> "File":
        return self

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> dict[str, object]:
        return {"type": "is-instance", "cls": cls}

    def __reduce__(self) -> tuple[Any, ...]:
        return File, (os.fspath(self), self.name)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def is_plain_name(name: str) -> bool:
    """Whether a name stays inside any folder that it is joined to, and can be printed as it is."""
    return name not in ("", ".", "..") and not _NOT_IN_NAME.search(name) and len(name.encode()) <= _MAX_NAME_BYTES


def safe_suffix(name: str) -> str:
    """The extension of a name, such as `.mp4`, if it is only a few letters and digits."""
    return found[0] if (found := _SAFE_SUFFIX.search(name)) else ""


def no_content(ref: FileRef, name: str) -> Path:
    """The `FindFile` of a reader that has only the attachment."""
    raise PieceworkError(f"the {ref.size:,} bytes of {name!r} are in a stored file, which is not read here.")


def ref_of(path: Path) -> FileRef:
    """Reads the whole file, unless it was hashed before and has not changed since."""
    try:
        found = path.stat()
        if not stat.S_ISREG(found.st_mode):
            raise Refused("invalid", f"{path} is not a regular file. Send each file of a folder, or an archive of it.")
        # A second write within one tick of the file system's clock would leave the file's times as they are.
        tick_ns = _SECOND_NS // 20 if found.st_ctime_ns % _SECOND_NS else 2 * _SECOND_NS
        is_settled = time.time_ns() - found.st_ctime_ns > tick_ns
        return (_hash_once if is_settled else _hash)(path, _identity(found))
    except OSError as error:
        raise Refused("invalid", f"cannot read the file {path}: {error.strerror}.") from None


def _identity(found: os.stat_result) -> tuple[int, ...]:
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _hash(path: Path, identity: tuple[int, ...]) -> FileRef:
    with path.open("rb") as content:
        ref = FileRef(hashlib.file_digest(content, "sha256").digest(), content.tell())
        # The last of an identity also changes with a new link or mode, which leaves the content alone.
        if _identity(os.fstat(content.fileno()))[:-1] != identity[:-1]:
            raise Refused("invalid", f"{path} changed while it was read. Finish writing it before you send it.")
    return ref


_hash_once = lru_cache(maxsize=4096)(_hash)
