"""The folders that a worker's jobs use on disk, and their removal, also after a kill."""

import fcntl
import itertools
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Final, NamedTuple

from piecework.local.home import SCRATCH, home, private_folder
from piecework.protocol.files import FileRef, safe_suffix

_PREFIX: Final = "worker-"
_LOCK: Final = "lock"


class CallFolder(NamedTuple):
    """Where everything of one call of a handler is. No path in it comes from a name that a creator chose."""

    path: Path

    def made(self, name: int | str) -> Path:
        (folder := self.path / str(name)).mkdir(parents=True, exist_ok=True)
        return folder

    def for_values(self) -> Path:
        """For a payload or a result that has to become a file."""
        return self.made("values")

    def content(self, ref: FileRef) -> Path:
        """Where the worker puts a file that a payload names."""
        return self.path / "files" / ref.sha256.hex()

    def result_of(self, job: int) -> Path:
        """Where the worker puts the result of a job that the running ones came after."""
        return self.path / "results" / str(job)

    def find(self, ref: FileRef, name: str) -> Path:
        """The content, at a path with the name's extension, which programs go by."""
        content = self.content(ref)
        if not (named := content.with_name(f"input-{content.name[:32]}{safe_suffix(name)}")).exists():
            link_or_copy(content, named)
        return named


class Scratch:
    """One worker's folder. It stays locked while the worker lives, so others can tell when to remove it."""

    def __init__(self) -> None:
        self._numbers, self._lock = itertools.count(), None
        try:
            # The folder that the workers of this home share.
            self.shared = private_folder(SCRATCH).absolute()
            while self._lock is None:
                self._path = self.shared / f"{_PREFIX}{os.urandom(6).hex()}"
                self._lock = try_lock(self._path)
        except OSError:
            try:
                self.shared = self._path = Path(tempfile.mkdtemp(prefix="piecework-"))
            except OSError:
                # With no writable disk at all, only the jobs that need one fail.
                self.shared = self._path = home() / SCRATCH / os.urandom(6).hex()

    def new_folder(self) -> CallFolder:
        """A folder that is not made yet."""
        return CallFolder(self._path / str(next(self._numbers)))

    def clear(self) -> None:
        """Remove every call's folder."""
        for folder in self._path.glob("[0-9]*"):
            remove(folder)

    def close(self) -> None:
        remove(self._path)
        if self._lock is not None:
            self._lock.close()


def try_lock(folder: Path) -> BinaryIO | None:
    """Make the folder if need be, and lock it until the file is closed. None if somebody else has it."""
    folder.mkdir(parents=True, exist_ok=True)
    with suppress(FileNotFoundError):
        lock = (folder / _LOCK).open("ab")
        with suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Its last holder may have removed the folder since it was opened.
            if os.path.samestat(os.fstat(lock.fileno()), (folder / _LOCK).stat()):
                return lock
        lock.close()
    return None


def remove_abandoned() -> None:
    """Remove the folders of this home's dead workers."""
    for folder in (home() / SCRATCH).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if lock := try_lock(folder):
                with lock:
                    remove(folder)


def remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        # A handler may have unpacked an archive with folders that cannot be written to.
        for parent, names, _ in os.walk(folder):
            for inner in (Path(parent, name) for name in names):
                with suppress(OSError):
                    if not inner.is_symlink():
                        inner.chmod(0o700)
        shutil.rmtree(folder, ignore_errors=True)


def link_or_copy(source: Path, to: Path) -> None:
    try:
        os.link(source, to)
    except FileExistsError:
        pass
    except OSError:
        # Some file systems have no hard links.
        shutil.copy2(source, to)
