"""Taking uploads, serving downloads and sweeping, over HTTP or in process. The contents move on threads."""

import asyncio
import logging
import shutil
import time
from bisect import bisect_left
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Final

from piecework.engine.access import has_right
from piecework.engine.engine import Engine
from piecework.engine.file_outages import FileOutages
from piecework.engine.visibility import Viewer
from piecework.local.partial_file import PartialFile
from piecework.protocol.attachments import FileRef, Role, StoredRole
from piecework.protocol.delta import worker_key
from piecework.protocol.errors import PieceworkError, Refused, Unavailable
from piecework.protocol.file_requests import Upload
from piecework.protocol.limits import DAY, HOUR, MIB, MINUTE, SECOND
from piecework.store.blobs import Blobs, new_blob_name
from piecework.store.files import KEPT_AFTER_USE_MS, StoredFile, file_name

log = logging.getLogger("piecework.files")

# How long an upload is kept that no job has named yet, and how long it is when its account needs the room.
KEPT_UNUSED_MS: Final = DAY
KEPT_UNUSED_WHEN_FULL_MS: Final = HOUR
# The database may be on the same disk.
_KEPT_FREE_BYTES: Final = 256 * MIB
_ANSWER_WITHIN_S: Final = 2.0
_SWEEP_S: Final = 5.0
_MOST_IN_MEMORY: Final = 4096


@dataclass
class _Arrival:
    """An upload under way. `work` opens it, or stores it once it is complete, and may take minutes."""

    record: StoredFile
    work: asyncio.Task[None] | None = None
    file: PartialFile | None = None
    senders: int = 0

    @property
    def is_working(self) -> bool:
        return self.work is not None and not self.work.done()


class FileService:
    """Lives as long as its engine. Unfinished uploads wait in the folder `staging`, which it makes when needed."""

    def __init__(self, engine: Engine, blobs: Blobs, staging: Path) -> None:
        self._engine = engine
        self._ledger = engine.writer.files
        self._market_id = engine.market.genesis.id
        self.blobs = blobs
        self._staging = staging
        self._arrivals: dict[str, _Arrival] = {}
        self._abandoned: list[Path] = []
        self._tidy_at = 0.0
        self._outages = FileOutages(partial(blobs.has_mark_of, self._market_id), engine.outages.note_files_away)
        self._watcher = asyncio.create_task(self._outages.watch())
        self._sweeper = asyncio.create_task(self._keep_sweeping())
        engine.stopped.add_done_callback(lambda _: self._stop())

    def _stop(self) -> None:
        for task in (self._sweeper, self._watcher, *(arrival.work for arrival in self._arrivals.values())):
            if task is not None:
                task.cancel()

    def _member_key(self, reader: str | None) -> str:
        """`reader`, if it still acts for a member."""
        if reader is None:
            raise Refused("unauthenticated", "files need a member's token, in the Authorization header.")
        market = self._engine.market
        if not market.is_member(market.account_of(reader, self._engine.clock.now_ms())):
            raise Refused("not_allowed", f"files are for members. Ask the operator to run: piecework invite {reader}")
        return reader

    def _uploader_key(self, reader: str | None) -> str:
        market, key = self._engine.market, self._member_key(reader)
        account = market.owner_of(key)
        if not has_right(market, key, "post", "work"):
            way_out = f"Ask {market.who(account)} to grant it."
            raise Refused("not_allowed", f"a key needs the right to post or to work to store a file. {way_out}")
        workers = (market.workers.get(worker_key(queue, account)) for queue in market.queues)
        if market.accounts[account].removed and not any(worker and worker.active for worker in workers):
            who = market.who(account)
            raise Refused("not_allowed", f"{who} was removed from this market, and has no job left to finish.")
        return key

    # Downloads

    async def download(
        self, reader: str | None, ref: FileRef, role: Role, id: int, offset: int
    ) -> AsyncGenerator[bytes]:
        """The file from `offset`. Any refusal comes before the first piece."""
        with self._engine.serving():
            record = self._visible(self._member_key(reader), ref, [(role, id)])
        if record is None:
            raise Refused("not_found", f"{role} {id} has no such file that this key may read. It may have been closed.")

        def read(start: int) -> bytes:
            with suppress(FileNotFoundError):
                return self.blobs.read(record.blob, start)
            return b""

        while offset < ref.size:
            if not (piece := (await self._outages.call(partial(read, offset)))[: ref.size - offset]):
                log.error("the file %s is missing from %s, or cut short", record.blob, self.blobs.name)
                raise Refused("not_found", "the market has lost this file. Its operator should run: piecework audit")
            # A key can be revoked in the hours that a download may take.
            self._member_key(reader)
            offset += len(piece)
            yield piece

    def _visible(self, key: str, ref: FileRef, holders: Sequence[tuple[StoredRole, int]]) -> StoredFile | None:
        viewer = Viewer(self._engine.market, self._engine.writer.loader, key)
        for role, id in viewer.readable_of(holders):
            if record := self._ledger.named_by(role, id, ref):
                return record
        return None

    # Uploads

    async def upload(self, reader: str | None, ref: FileRef, offset: int, body: AsyncIterator[bytes]) -> Upload:
        """Keep what `body` adds to the file, even if it breaks off. It may be left unread."""
        with self._engine.serving() as now_ms:
            record = self._reserved(self._uploader_key(reader), ref, now_ms)
        if record.is_stored:
            if await self._outages.call(partial(self.blobs.exists, record.blob)):
                return Upload(ref.size, stored=True)
            with self._engine.serving():
                self._ledger.save(lost._replace(is_stored=0) for lost in self._ledger.find([record.name]))
        arrival = self._arrival(record)
        arrival.senders += 1
        try:
            return await self._receive(arrival, offset, body)
        except OSError as error:
            # The body's own failures are the caller's, and leave the upload as it is.
            if not isinstance(error, ConnectionError):
                self._forget(arrival)
                raise self._outages.failed(error) from error
            raise
        finally:
            arrival.senders -= 1

    async def _receive(self, arrival: _Arrival, offset: int, body: AsyncIterator[bytes]) -> Upload:
        size = arrival.record.size
        if await self._is_still_working(arrival):
            return Upload(0 if arrival.file is None else arrival.file.size, checking=True)
        file = arrival.file
        assert file is not None
        if offset <= file.size < size:
            await self._require_disk(size - file.size)
            try:
                async for data in body:
                    # The node's next engine takes this upload over, and has to find it as it is now.
                    self._engine.require_serving()
                    if offset + len(data) > size:
                        raise Refused("invalid", f"the body runs past the file's {size:,} bytes.")
                    # Another sender of the same file may be ahead.
                    new, offset = data[file.size - offset :], offset + len(data)
                    if new:
                        await file.append(new)
            finally:
                await file.flush()
        if file.size < size:
            return Upload(file.size)
        if not (arrival.record.is_stored or arrival.is_working):
            self._engine.require_serving()
            self._start(arrival, self._store(arrival, file))
        checking = await self._is_still_working(arrival)
        return Upload(size, stored=not checking, checking=checking)

    def _reserved(self, key: str, ref: FileRef, now_ms: int) -> StoredFile:
        """The account's record of the file, which is made if need be, and then kept for a day."""
        account = self._engine.market.owner_of(key)
        name, due_ms = file_name(ref, account), now_ms + KEPT_UNUSED_MS
        for record in self._ledger.find([name]):
            if record.due_ms < due_ms - 5 * MINUTE:
                self._ledger.save([record._replace(due_ms=due_ms)])
            return record
        record = StoredFile(name, new_blob_name(ref.sha256), ref.size, account, 0, due_ms)
        self._make_room(record, now_ms)
        if (seen := self._visible(key, ref, self._ledger.some_holders(ref))) and seen.is_stored:
            record = record._replace(blob=seen.blob, is_stored=1)
        self._ledger.add(record)
        return record

    def _make_room(self, new: StoredFile, now_ms: int) -> None:
        ledger, account = self._ledger, new.charged_to
        while (excess := ledger.charged[account] + new.charge - ledger.quota) > 0:
            idle = ledger.due(now_ms + KEPT_UNUSED_MS - KEPT_UNUSED_WHEN_FULL_MS, account)
            if not idle or new.charge > ledger.quota:
                raise Refused(
                    "too_large",
                    f"a file of {new.size:,} bytes does not fit: this account's files take "
                    f"{ledger.charged[account]:,} of its {ledger.quota:,} bytes. Close finished jobs, or ask the "
                    "operator to raise --file-quota. An upload that no job names stops counting after an hour.",
                )
            enough = bisect_left(list(accumulate(file.charge for file in idle)), excess) + 1
            self._drop_unused(idle[:enough])

    async def _require_disk(self, size: int) -> None:
        if (await self._outages.call(partial(shutil.disk_usage, self._staging))).free < size + _KEPT_FREE_BYTES:
            log.error("the disk of %s has no room for an upload of %d bytes", self._staging, size)
            raise Refused("too_large", f"the market's disk has no room for {size:,} more bytes. Tell its operator.")

    def _arrival(self, record: StoredFile) -> _Arrival:
        if (arrival := self._arrivals.get(record.name)) is None:
            if len(self._arrivals) >= _MOST_IN_MEMORY:
                # What they received stays on the disk.
                for idle in [each for each in self._arrivals.values() if not (each.senders or each.is_working)]:
                    self._forget(idle)
            arrival = self._arrivals[record.name] = _Arrival(record._replace(is_stored=0))
            self._start(arrival, self._open(arrival))
        return arrival

    def _forget(self, arrival: _Arrival) -> None:
        if self._arrivals.get(arrival.record.name) is arrival:
            del self._arrivals[arrival.record.name]

    def _start(self, arrival: _Arrival, work: Coroutine[None, None, None]) -> None:
        arrival.work = asyncio.create_task(work)
        # Its sender may never ask again, and asyncio would log the failure a second time.
        arrival.work.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def _is_still_working(self, arrival: _Arrival) -> bool:
        """Wait for the work, but not so long that the sender takes the market for dead. Raises its failure."""
        work = arrival.work
        assert work is not None
        if not work.done():
            await asyncio.wait([work], timeout=_ANSWER_WITHIN_S)
        self._engine.require_serving()
        if work.done() and (failure := work.exception()) is not None:
            self._forget(arrival)
            raise failure
        return not work.done()

    def _staged(self, record: StoredFile) -> Path:
        return self._staging / f"{Path(record.blob).name}-{record.owner}"

    async def _open(self, arrival: _Arrival) -> None:
        with self._engine.serving():
            is_first = not self._ledger.has_any()

        def open_staged() -> PartialFile:
            self.blobs.require_of(self._market_id, may_be_new=is_first)
            self._staging.mkdir(mode=0o700, parents=True, exist_ok=True)
            (path := self._staged(arrival.record)).touch(mode=0o600)
            return PartialFile(path)

        arrival.file = await self._outages.call(open_staged)

    async def _store(self, arrival: _Arrival, file: PartialFile) -> None:
        record = arrival.record
        is_right = await file.finish() == record.ref.sha256
        await self._outages.call(partial(self.blobs.take, record.blob, file.path) if is_right else file.path.unlink)
        with self._engine.serving() as now_ms:
            current = [found for found in self._ledger.find([record.name]) if found.blob == record.blob]
            if not is_right:
                self._ledger.save(found._replace(due_ms=now_ms) for found in current)
                raise Refused("invalid", "what was uploaded does not match its hash. Did the file change on the way?")
            if not current:
                self._ledger.discard_if_unshared(record.blob)
                raise Unavailable("the upload was swept while it was being stored. Send it again.")
            self._ledger.save([current[0]._replace(is_stored=1)])
        arrival.record = record._replace(is_stored=1)
        # Only now, so that a failure while it was copied to a bucket does not cost the sender its upload.
        await self._outages.call(partial(file.path.unlink, missing_ok=True))
        self._forget(arrival)

    # Sweeping

    def _drop_unused(self, records: list[StoredFile]) -> None:
        for record in self._ledger.drop_unused(records):
            if not record.is_stored:
                self._arrivals.pop(record.name, None)
                self._abandoned.append(self._staged(record))

    async def _keep_sweeping(self) -> None:
        # Clients that were cut off by an outage get the time to come back for their files.
        await asyncio.sleep(KEPT_AFTER_USE_MS / SECOND)
        while True:
            with suppress(PieceworkError):
                await self.sweep()
            await asyncio.sleep(_SWEEP_S)

    async def sweep(self) -> None:
        """Delete the files that are due and that no attachment names."""
        while True:
            with self._engine.serving() as now_ms:
                if due := self._ledger.due(now_ms):
                    self._drop_unused(due)
                blobs = self._ledger.discarded()
            if blobs and not await self._outages.call(partial(self._delete, blobs), is_for_transfer=False):
                blobs = []
            if blobs:
                with self._engine.serving():
                    self._ledger.forget_discarded(blobs)
            elif not due:
                break
            await asyncio.sleep(0)
        if self._abandoned or time.monotonic() > self._tidy_at:
            abandoned, self._abandoned, self._tidy_at = self._abandoned, [], time.monotonic() + HOUR / SECOND
            await self._outages.call(partial(self._tidy_staging, abandoned), is_for_transfer=False)

    def _delete(self, blobs: list[str]) -> bool:
        # Asked after the blobs were discarded, so a backup or an audit that starts later does not need them.
        if self.blobs.is_kept(self._market_id):
            return False
        for blob in blobs:
            self.blobs.delete(blob)
        return True

    def _tidy_staging(self, abandoned: list[Path]) -> None:
        """Old uploads may also be here that another node has swept from the tables."""
        for path in abandoned:
            path.unlink(missing_ok=True)
        for path in self._staging.glob("*"):
            with suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime > KEPT_UNUSED_MS / SECOND:
                    path.unlink()
