"""What the server, witnesses and holders keep on disk about a vault."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, TypeVar

import msgspec
from filelock import FileLock, Timeout

from piecework.local.atomic import write_file
from piecework.local.home import private_folder
from piecework.protocol.keys import public_key
from piecework.solana.errors import VaultError
from piecework.solana.tree import Root

T = TypeVar("T")


def vault_folder(vault: str, *parts: str) -> Path:
    # The address may come from a server, and must not name another folder.
    public_key(vault)
    return private_folder("vaults", vault, *parts)


def write_record(path: Path, record: object) -> None:
    write_file(path, msgspec.json.encode(record))


def read_record(path: Path, form: type[T]) -> T | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=form)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise VaultError(f"{path} is damaged ({error}). Restore it, or move it away.") from None


@contextmanager
def locked(path: Path, what: str) -> Iterator[None]:
    """Hold a lock on `path`, or fail at once if another process has it."""
    try:
        held = FileLock(path.with_suffix(".lock")).acquire(blocking=False)
    except Timeout:
        raise VaultError(f"another process is running {what} with this key. Let it finish, or stop it.") from None
    with held:
        yield


class RootFiles:
    """A folder with the leaves, or one holder's proof, for each of several roots."""

    def __init__(self, folder: Path, kind: Literal["leaves", "proof"]) -> None:
        self._folder = folder
        self._kind = kind

    def path(self, digest: bytes) -> Path:
        return self._folder / f"{self._kind}-{digest.hex()}.json"

    def put(self, root: Root, document: bytes) -> None:
        write_file(self.path(root.digest), document)

    def keep_only(self, roots: Iterable[Root | None]) -> None:
        kept = {self.path(root.digest) for root in roots if root}
        for path in set(self._folder.glob(f"{self._kind}-*.json")) - kept:
            path.unlink(missing_ok=True)
