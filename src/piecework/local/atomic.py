"""Writing a file so that a crash or a power cut leaves the old content or the new, and never a part of it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_file(
    path: Path, *, overwrite: bool = True, private: bool = True, draft: Path | None = None, sync_name: bool = True
) -> Iterator[BinaryIO]:
    """A draft to write to, which becomes `path` if the block ends without an error.

    Without `overwrite`, a name that is taken raises `FileExistsError`. A caller that has the file to itself can name
    the `draft`, so that kills leave one behind at most. One that writes many files can turn `sync_name` off, and call
    `sync_folder` once.
    """
    draft = draft or path.with_name(f".{os.urandom(6).hex()}.part")
    descriptor = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600 if private else 0o666)
    file = os.fdopen(descriptor, "w+b")
    try:
        yield file
        file.flush()
        os.fsync(descriptor)
        # A link, unlike a rename, fails if the name is taken.
        (os.replace if overwrite else os.link)(draft, path)
    finally:
        draft.unlink(missing_ok=True)
        # After a full disk, closing tries the same write again, and its error would hide the first.
        with suppress(OSError):
            file.close()
    if sync_name:
        sync_folder(path.parent)


def write_file(path: Path, content: bytes, *, overwrite: bool = True) -> None:
    """Write a whole file that only this user can read."""
    with atomic_file(path, overwrite=overwrite) as file:
        file.write(content)


def sync_folder(folder: Path) -> None:
    """Make the names in `folder` survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
