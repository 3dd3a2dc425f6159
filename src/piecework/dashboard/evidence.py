"""Payloads, results and reasons as text that is safe to show and quick to make, whatever their size."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Final

import msgspec

from piecework.protocol.attachments import (
    BYTES,
    HEADER_BYTES,
    JSON,
    ROLES,
    SALT_BYTES,
    TEXT,
    BadAttachment,
    Role,
    unpack,
)
from piecework.protocol.queries import ListJobs
from piecework.protocol.records import Job
from piecework.protocol.replies import Records
from piecework.protocol.text import visible

SHOWN_BYTES: Final = 8000
FORMS: Final = {JSON: "JSON", TEXT: "text", BYTES: "bytes"}

_SHOWN_LINES: Final = 200
_SHOWN_BINARY_BYTES: Final = 128
_PARSED_BYTES: Final = 256 * 1024


@dataclass(frozen=True)
class Preview:
    form: str
    size: int
    lines: list[str]
    cut: bool


@dataclass(frozen=True)
class EvidenceItem:
    """One attachment of a job or a task. `attachment` is None if the market did not give it to this reader."""

    title: str
    role: Role
    hash: bytes
    attachment: bytes | None

    @property
    def preview(self) -> Preview | None:
        return None if self.attachment is None else preview(self.attachment)


async def gather(
    read: Callable[[ListJobs], Awaitable[Records]], ids: tuple[int, ...]
) -> list[tuple[Job, list[EvidenceItem]]]:
    """These jobs with their attachments. A reply holds about 4 MiB of them, so each role is read separately."""
    found = Records()
    for role in ROLES if ids else ():
        page = await read(ListJobs(ids=ids, include=(role,)))
        setattr(found, role, getattr(page, role))
        found.jobs = page.jobs
    return [(job, _evidence_of(job, found)) for job in found.jobs]


def _evidence_of(job: Job, found: Records) -> list[EvidenceItem]:
    payload: Role = "task_payloads" if job.task else "payloads"
    had: list[tuple[str, Role, bytes | None, bytes | None]] = [
        ("Payload", payload, job.payload_hash, getattr(found, payload).get(job.task or job.id)),
        ("Result", "results", job.result_hash, found.results.get(job.id)),
        ("Reason for the dispute", "reasons", job.reason_hash, found.reasons.get(job.id)),
        ("Worker's error", "errors", job.error_hash, found.errors.get(job.id)),
    ]
    return [EvidenceItem(title, role, hash, attachment) for title, role, hash, attachment in had if hash]


def preview(attachment: bytes) -> Preview:
    kind, size = attachment[SALT_BYTES], len(attachment) - HEADER_BYTES
    head = attachment[HEADER_BYTES : HEADER_BYTES + SHOWN_BYTES]
    if kind == BYTES:
        rows = [head[at : at + 16].hex(" ") for at in range(0, min(size, _SHOWN_BINARY_BYTES), 16)]
        return Preview(FORMS[kind], size, rows, size > _SHOWN_BINARY_BYTES)
    form = FORMS[kind]
    if kind == JSON and size <= SHOWN_BYTES:
        try:
            # This moves only white space, so numbers keep every digit.
            head = msgspec.json.format(head)
        except msgspec.DecodeError:
            form = "invalid JSON"
    lines = visible(head.decode(errors="replace").replace("\r\n", "\n")).split("\n")
    return Preview(form, size, lines[:_SHOWN_LINES], size > SHOWN_BYTES or len(lines) > _SHOWN_LINES)


def answer(attachment: bytes) -> object:
    """What results are compared by: the decoded value, or the bytes if decoding so many would hold up commits."""
    with suppress(BadAttachment):
        if len(attachment) <= _PARSED_BYTES:
            return unpack(attachment)
    return ("undecoded", attachment[SALT_BYTES:])


def differing_lines(shown: Preview, other: Preview) -> set[int]:
    """The lines of `shown` that `other` lacks."""
    changes = SequenceMatcher(None, other.lines, shown.lines).get_opcodes()
    return {line for change, _, _, start, end in changes if change != "equal" for line in range(start, end)}
