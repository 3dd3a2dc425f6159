"""The two requests that move a file's content, as a stream of raw bytes."""

from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import ClassVar, Final

from msgspec import Struct

from piecework.protocol.attachments import FileRef, Role

FILES_PATH: Final = "/v1/files"
OCTETS: Final = "application/octet-stream"
DEFAULT_FILE_QUOTA: Final = 100 * 10**9


class Upload(Struct, frozen=True):
    """How much of a file the market has. While it is `checking`, it takes no bytes: ask again."""

    received: int
    stored: bool = False
    checking: bool = False


@dataclass(frozen=True)
class PutFile:
    """Add `length` bytes at `offset`. With none, it only asks. The reply is an `Upload`."""

    # aiohttp would repeat a PUT by itself after a dropped connection, with only the unsent rest of its body.
    method: ClassVar = "POST"

    ref: FileRef
    offset: int
    length: int
    # Each call gives the bytes from their start.
    body: Callable[[], AsyncIterator[bytes]]

    @property
    def target(self) -> str:
        return f"{FILES_PATH}/{self.ref.sha256.hex()}?size={self.ref.size}&offset={self.offset}"


@dataclass(frozen=True)
class GetFile:
    """Read from `offset` to the end of a file that an attachment names. The reply goes to `receive` as it arrives."""

    method: ClassVar = "GET"

    ref: FileRef
    role: Role
    id: int
    offset: int
    receive: Callable[[bytes], Awaitable[None]]

    @property
    def target(self) -> str:
        where = f"role={self.role}&id={self.id}&offset={self.offset}"
        return f"{FILES_PATH}/{self.ref.sha256.hex()}?size={self.ref.size}&{where}"


FileRequest = PutFile | GetFile
