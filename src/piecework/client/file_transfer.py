"""Uploading and downloading files, in flat memory, going on from where a break left off."""

import asyncio
import fcntl
import os
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Final, Protocol

import msgspec

from piecework.client.retry import retry
from piecework.local.forks import abandon, notify_after_fork
from piecework.local.partial_file import PartialFile
from piecework.local.threads import in_thread
from piecework.protocol.attachments import FileRef, Role, WrongHash
from piecework.protocol.errors import Closed, PieceworkError, Refused, Unavailable
from piecework.protocol.file_requests import FileRequest, GetFile, PutFile, Upload
from piecework.protocol.limits import MAX_REQUEST_BYTES, MIB

OnProgress = Callable[[int], None] | None

# Well within the minute for which the market keeps a file after its last job.
_SURELY_STORED_S: Final = 15.0
_MOST_AT_ONCE: Final = 16
# A file this small is sent without asking first whether the market has it.
_SMALL_BYTES: Final = 64 * 1024
_READ_BYTES: Final = MIB
_LOCK_POLL_S: Final = 0.1

_decode_upload = msgspec.msgpack.Decoder(Upload).decode


class _Connection(Protocol):
    patience_s: float

    async def transfer(self, request: FileRequest) -> bytes: ...


@dataclass
class _SharedUpload:
    task: asyncio.Task[None]
    callers: int = 0


class FileTransfers:
    """One connection's files. `on_progress` gets the bytes that have moved since its last call."""

    def __init__(self, connection: _Connection) -> None:
        self._connection = connection
        # When the market last said that it has a file, oldest first.
        self._stored_at: OrderedDict[FileRef, float] = OrderedDict()
        self._start_afresh()
        notify_after_fork(self)

    def _start_afresh(self) -> None:
        self._uploads: dict[FileRef, _SharedUpload] = {}
        self._upload_slots = asyncio.Semaphore(_MOST_AT_ONCE)
        self._download_slots = asyncio.Semaphore(_MOST_AT_ONCE)

    def after_fork(self) -> None:
        abandon(self._uploads)
        self._start_afresh()

    async def close(self) -> None:
        tasks = [upload.task for upload in self._uploads.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def upload_all(self, sources: Mapping[FileRef, Path], on_progress: OnProgress = None) -> None:
        """Store the files of one attachment. When this returns, a transaction may name them."""
        # The second round asks again about those that the market may have dropped while the others were sent.
        for _ in range(2):
            uploads = [asyncio.ensure_future(self.upload(ref, path, on_progress)) for ref, path in sources.items()]
            try:
                await asyncio.gather(*uploads)
            finally:
                for upload in uploads:
                    upload.cancel()

    async def upload(self, ref: FileRef, path: Path, on_progress: OnProgress = None) -> None:
        """Store a file, unless the market has it. Callers share one upload, which stops when the last is cancelled."""
        if self._was_just_stored(ref):
            return
        if ref not in self._uploads:
            self._uploads[ref] = _SharedUpload(asyncio.create_task(self._upload(ref, path, on_progress)))
        shared = self._uploads[ref]
        shared.callers += 1
        try:
            await asyncio.wait([shared.task])
        finally:
            shared.callers -= 1
            if not shared.callers:
                del self._uploads[ref]
                shared.task.cancel()
        if shared.task.cancelled():
            raise Closed
        shared.task.result()

    async def is_stored(self, ref: FileRef) -> bool:
        """Whether a transaction may name the file as it is: this account stored it, or sees it in some job."""
        if not self._was_just_stored(ref):
            question = PutFile(ref, 0, 0, _nothing)
            await self._persist(lambda: self._put(question), lambda: 0)
        return ref in self._stored_at

    def _was_just_stored(self, ref: FileRef) -> bool:
        while self._stored_at and next(iter(self._stored_at.values())) < time.monotonic() - _SURELY_STORED_S:
            self._stored_at.popitem(last=False)
        return ref in self._stored_at

    async def _put(self, request: PutFile) -> Upload:
        state = _decode_upload(await self._connection.transfer(request))
        if state.stored:
            self._stored_at.setdefault(request.ref, time.monotonic())
        return state

    async def _upload(self, ref: FileRef, path: Path, on_progress: OnProgress) -> None:
        received = 0

        async def send(offset: int, most_bytes: int) -> Upload:
            length = min(most_bytes, ref.size - offset)
            if length:
                # Inside a request, a file that cannot be read would pass for a broken link, and be tried again.
                _require_unchanged(path, ref)
            return await self._put(PutFile(ref, offset, length, partial(_read, path, offset, length, on_progress)))

        async def attempt() -> None:
            nonlocal received
            state = await send(0, ref.size if ref.size <= _SMALL_BYTES else 0)
            while not state.stored:
                received = max(received, state.received)
                state = await send(state.received, 0 if state.checking else MAX_REQUEST_BYTES)

        async with self._upload_slots:
            try:
                await self._persist(attempt, lambda: received)
            except Refused as refusal:
                if refusal.code != "invalid":
                    raise
                # The market has dropped what it had, which a power cut or an earlier sender may have spoiled.
                try:
                    await self._persist(attempt, lambda: received)
                except Refused as again:
                    raise Refused(again.code, f"{path}: {again}") from None

    async def download(self, ref: FileRef, role: Role, id: int, to: Path, on_progress: OnProgress = None) -> None:
        """Fetch a file of the attachment that job or task `id` has in `role`. `to` appears only once it is checked."""
        draft = to.with_name(f".{sha256(os.fsencode(to.name) + ref.sha256).hexdigest()[:32]}.part")
        async with self._download_slots, _locked(draft):
            while True:
                file = await in_thread(lambda: PartialFile(draft))
                is_resumed = file.size > 0
                try:
                    await self._fetch(file, ref, role, id, on_progress)
                except Refused:
                    draft.unlink()
                    raise
                if await file.finish() == ref.sha256:
                    draft.replace(to)
                    return
                if not is_resumed:
                    draft.unlink()
                    raise WrongHash("the market served a file that does not match its hash. Run: piecework audit")
                os.truncate(draft, 0)

    async def _fetch(self, file: PartialFile, ref: FileRef, role: Role, id: int, on_progress: OnProgress) -> None:
        async def receive(data: bytes) -> None:
            if file.size + len(data) > ref.size:
                raise WrongHash("the market served more bytes than the file has. Run: piecework audit")
            try:
                await file.append(data)
            except OSError as error:
                raise _LocalFailure(error) from None
            if on_progress is not None:
                on_progress(len(data))

        async def attempt() -> None:
            if file.size < ref.size:
                await self._connection.transfer(GetFile(ref, role, id, file.size, receive))
            if file.size < ref.size:
                raise Unavailable("the market's reply ended before the file did.")

        await self._persist(attempt, lambda: file.size)

    async def _persist(self, attempt: Callable[[], Awaitable[object]], progress: Callable[[], int]) -> None:
        """Try until an attempt succeeds. The connection's patience starts again whenever `progress` has grown."""
        failure: Unavailable | None = None

        async def failure_after_progress() -> Unavailable | None:
            before = progress()
            try:
                await attempt()
            except Unavailable as error:
                if failure is not None and progress() == before:
                    raise
                return error
            except _LocalFailure as local:
                raise local.args[0] from None
            return None

        failure = await failure_after_progress()
        while failure is not None:
            patience_s = self._connection.patience_s
            failure = await retry(failure_after_progress, failure, patience_s, patience_s)


class _LocalFailure(Exception):
    """Carries an error of this machine's disk through the transport, which would take it for one of the network."""


def _require_unchanged(path: Path, ref: FileRef) -> None:
    try:
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
    except OSError as error:
        raise Refused("invalid", f"cannot read {path}: {error.strerror}. Keep it until it has been sent.") from None
    if size != ref.size:
        raise PieceworkError(f"{path} changed while it was being sent. Send it again once it is complete.")


async def _nothing() -> AsyncIterator[bytes]:
    yield b""


async def _read(path: Path, offset: int, length: int, on_progress: OnProgress) -> AsyncIterator[bytes]:
    def read(start: int, count: int) -> bytes:
        with path.open("rb") as file:
            file.seek(start)
            return file.read(count)

    end = offset + length
    while offset < end:
        data = await in_thread(partial(read, offset, min(_READ_BYTES, end - offset)))
        if not data:
            raise OSError(f"{path} has become shorter")
        yield data
        offset += len(data)
        if on_progress is not None:
            on_progress(len(data))


@asynccontextmanager
async def _locked(draft: Path) -> AsyncIterator[None]:
    """Make `draft` if need be, and keep other downloads out of it, in this process or another."""
    while True:
        with draft.open("ab") as file:
            is_ours = False
            with suppress(BlockingIOError, FileNotFoundError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # The last holder may have renamed it since it was opened.
                is_ours = os.path.samestat(os.fstat(file.fileno()), draft.stat())
            if is_ours:
                yield
                return
        await asyncio.sleep(_LOCK_POLL_S)
