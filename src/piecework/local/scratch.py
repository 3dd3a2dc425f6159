"""Folders for downloads and for values on their way out. Each lasts as long as the object that stands for it."""

import fcntl
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Final

from piecework.local.home import SCRATCH, home, private_folder

# What a process leaves behind stays this long, so that a download can go on when the program is started again.
_KEPT_S: Final = 24 * 3600
_LOCK: Final = "lock"
_UNFINISHED: Final = "unfinished"


class Scratch:
    """With `resume`, this takes over a folder with the same `label` that was left behind, if there is one."""

    def __init__(self, label: str, *, resume: bool = False) -> None:
        own = _folder_of(os.getpid(), home())
        own.mkdir(parents=True, exist_ok=True)
        self.path = Path(tempfile.mkdtemp(prefix=f"{label}-", dir=own))
        self._remove = weakref.finalize(self, _remove, self.path, os.getpid())
        for left in (left for folder in _unowned(own.parent) for left in folder.glob(f"{label}-*")) if resume else ():
            # Another process may be first.
            with suppress(OSError):
                left.replace(self.path)
                break

    def __fspath__(self) -> str:
        return str(self.path)

    def leave_behind(self) -> None:
        """Keep the folder for a later `resume`."""
        self._remove.detach()
        with suppress(OSError):
            (unfinished := self.path.parent.with_name(_UNFINISHED)).mkdir(exist_ok=True)
            self.path.replace(unfinished / self.path.name)


def _remove(folder: Path, owner: int) -> None:
    # A forked process has copies of its parent's objects.
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


@cache
def _folder_of(pid: int, _home: Path) -> Path:
    """It is in the home, since the system's temporary folder is often in memory. A lock shows that it is in use.

    A process can have several homes in turn, as a sandbox has one that is deleted with it.
    """
    try:
        own = Path(tempfile.mkdtemp(dir=private_folder(SCRATCH)))
    except OSError:
        # The home is read-only, as in many containers.
        own = Path(tempfile.mkdtemp(dir=tempfile.mkdtemp(prefix="piecework-")))
        weakref.finalize(_folder_of, _remove, own.parent, pid)
    fcntl.flock(os.open(own / _LOCK, os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_EX)
    weakref.finalize(_folder_of, _remove, own, pid)
    for folder in _unowned(own.parent):
        with suppress(OSError):
            for left in list(folder.iterdir()) if folder.name == _UNFINISHED else [folder]:
                if time.time() - left.stat().st_mtime > _KEPT_S:
                    shutil.rmtree(left)
    return own


def _unowned(root: Path) -> Iterator[Path]:
    for folder in root.iterdir():
        with suppress(OSError):
            if folder.name != _UNFINISHED:
                with (folder / _LOCK).open("r+b") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield folder
