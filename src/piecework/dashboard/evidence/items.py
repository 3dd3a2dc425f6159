"""The attachments of jobs, each with the start of its pieces."""

import re
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from typing import Final

from piecework.dashboard.evidence.pieces import Holder, Piece, pieces_of
from piecework.dashboard.page_request import PageRequest
from piecework.protocol.attachments import Role
from piecework.protocol.errors import PieceworkError
from piecework.protocol.formats import BINARY, Format
from piecework.protocol.limits import MAX_INLINE_BYTES
from piecework.protocol.queries import ListJobs
from piecework.protocol.records import Job
from piecework.protocol.text import visible

TITLES: Final[dict[Role, str]] = {
    "payloads": "Payload",
    "task_payloads": "Payload",
    "results": "Result",
    "reasons": "Reason for the dispute",
    "errors": "Error",
}
_PREVIEW_BYTES: Final = {"text": 16_000, "numbers": 512, "hex": 128}
_PREVIEW_PIECES: Final = 6
_REST_OF_CHARACTER: Final = re.compile(rb"[\x80-\xbf]{0,3}")


@dataclass(frozen=True)
class Excerpt:
    """A stretch of one piece. `next` is where the following one starts, if there is more."""

    label: str
    format: Format
    size: int
    text: str = ""
    next: int | None = None
    readable_size: int = 0
    problem: str | None = None


@dataclass(frozen=True)
class EvidenceItem:
    """One attachment. It has no excerpts if the market did not give it to this reader."""

    role: Role
    hash: bytes
    excerpts: tuple[Excerpt, ...] = ()
    pieces: int = 0
    # Who wrote an error, since the job may have gone on to another worker.
    by: str | None = None

    @property
    def title(self) -> str:
        return TITLES[self.role]


async def excerpt(piece: Piece, start: int = 0, scale: int = 1) -> Excerpt:
    """`scale` times as much as a preview has."""
    try:
        format, content = await piece.format(), await piece.readable()
        if format.shown_as not in _PREVIEW_BYTES:
            return Excerpt(piece.label, format, piece.content.size)
        size = scale * _PREVIEW_BYTES[format.shown_as]
        start -= 0 if format.shown_as == "text" else start % 16
        data = await content.read(start, size + 3)
    except PieceworkError as error:
        return Excerpt(piece.label, BINARY, piece.content.size, problem=str(error))
    if format.shown_as == "text" and len(data) > size and (rest := _REST_OF_CHARACTER.match(data, size)):
        size = rest.end()
    text = visible(piece.as_text(data[:size], format).replace("\r\n", "\n"))
    end = start + size
    return Excerpt(piece.label, format, piece.content.size, text, end if end < content.size else None, content.size)


async def item_of(request: PageRequest, holder: Holder, hash: bytes, attachment: bytes | None) -> EvidenceItem:
    if attachment is None:
        return EvidenceItem(holder.role, hash)
    pieces, count = await pieces_of(request, holder, attachment, slice(_PREVIEW_PIECES))
    return EvidenceItem(holder.role, hash, tuple([await excerpt(piece) for piece in pieces]), count)


def _hashes(job: Job) -> dict[Holder, bytes]:
    hashes = {
        Holder("task_payloads", job.task) if job.task else Holder("payloads", job.id): job.payload_hash,
        Holder("results", job.id): job.result_hash,
        Holder("reasons", job.id): job.reason_hash,
        Holder("errors", job.id): job.error_hash,
    }
    return {holder: hash for holder, hash in hashes.items() if hash}


async def attachments_of(request: PageRequest, role: Role, jobs: list[Job]) -> AsyncIterator[tuple[Holder, bytes]]:
    """Those that the reader may see. A reply holds about 4 MiB of them, so this asks until it has had them all."""
    left = {job.id: holder for job in jobs for holder in _hashes(job) if holder.role == role}
    while left:
        found: dict[int, bytes] = getattr(await request.read(ListJobs(ids=tuple(left), include=(role,))), role)
        for id, attachment in found.items():
            yield Holder(role, id), attachment
        if sum(map(len, found.values())) < MAX_INLINE_BYTES:
            return
        left = {job: holder for job, holder in left.items() if holder.id not in found}
        await request.service.wait_for_turn(request.key)


async def evidence_of(request: PageRequest, jobs: list[Job]) -> list[tuple[Job, list[EvidenceItem]]]:
    hashes = {holder: hash for job in jobs for holder, hash in _hashes(job).items()}
    items = {holder: EvidenceItem(holder.role, hash) for holder, hash in hashes.items()}
    for role in TITLES:
        async for holder, attachment in attachments_of(request, role, jobs):
            items[holder] = await item_of(request, holder, hashes[holder], attachment)
    for job in jobs:
        if (holder := Holder("errors", job.id)) in items:
            items[holder] = replace(items[holder], by=job.error_by)
    return [(job, [items[holder] for holder in _hashes(job)]) for job in jobs]


async def inputs_of(request: PageRequest, jobs: list[Job], most: int) -> dict[int, list[tuple[int, EvidenceItem]]]:
    """For each job with a result to judge: the ids and results of the first `most` jobs that it came after."""
    wanted = {job.id: job.after[:most] for job in jobs if job.after and job.result_hash}
    ids = tuple({id for after in wanted.values() for id in after})
    earlier = (await request.read(ListJobs(ids=ids))).jobs if ids else []
    items = {job.id: EvidenceItem("results", job.result_hash) for job in earlier if job.result_hash}
    async for holder, attachment in attachments_of(request, "results", earlier):
        items[holder.id] = await item_of(request, holder, items[holder.id].hash, attachment)
    return {later: [(id, items[id]) for id in after if id in items] for later, after in wanted.items()}


async def gather(request: PageRequest, ids: tuple[int, ...]) -> list[tuple[Job, list[EvidenceItem]]]:
    return await evidence_of(request, (await request.read(ListJobs(ids=ids))).jobs) if ids else []
