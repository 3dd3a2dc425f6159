"""A line of the output, and how a finished job or task becomes one."""

import re
from collections.abc import Callable
from hashlib import sha256
from typing import Any, Final

import msgspec
from msgspec import Raw, Struct

from piecework.client.errors import JobFailed, NoAgreement, TaskFailed
from piecework.client.job import AsyncJob
from piecework.client.task import AsyncTask
from piecework.files.saved_values import PartNote, as_json
from piecework.protocol.attachments import SALT_BYTES, BadAttachment, WrongHash, has_parts, pack
from piecework.protocol.files import File

DISTRUSTED: Final = "distrusted"
NO_SALT: Final = bytes(SALT_BYTES)
_LINE_END: Final = re.compile("\r\n?")


class Line(Struct, kw_only=True, omit_defaults=True, gc=False):
    """`key` is the origin of the result, a dot, and the row's key. `results` are those that did not agree, by job."""

    input: Raw
    state: str
    result: Any
    encoding: str | None = None
    # Until the line is made ready for JSON, an empty list says that the result may have parts.
    parts: list[PartNote] | None = None
    error: str | None = None
    results: dict[str, dict[str, Any]] | None = None
    job: int = 0
    task: int = 0
    checked: bool | None = None
    worker: str | None = None
    other_jobs: tuple[int, ...] = ()
    cost: str
    key: str

    @property
    def id(self) -> int:
        return self.job or self.task

    @property
    def is_done(self) -> bool:
        return self.state == "completed"

    @property
    def is_undecided(self) -> bool:
        """Whether its job may yet be paid for a result that this line does not hold."""
        return self.state in ("submitted", "disputed")


decode_line: Final = msgspec.json.Decoder(Line).decode
encode_json: Final = msgspec.json.Encoder().encode


def fingerprint(content: bytes) -> str:
    return sha256(content).hexdigest()[:24]


def packed_row(payload: object) -> bytes:
    """The same for the same payload, whatever the order of its fields. Its fingerprint is the row's key."""
    return pack(payload, NO_SALT, sort_keys=True)


def with_plain_line_ends(cells: dict[str, str]) -> dict[str, str]:
    return {_LINE_END.sub("\n", name): _LINE_END.sub("\n", cell) for name, cell in cells.items()}


def ready_for_json(line: Line, place: Callable[[File], str]) -> Line:
    """JSON cannot hold bytes, arrays or files, and a reader has to be able to tell them from text and lists."""
    if line.parts is not None or isinstance(line.result, bytes):
        line.result, line.encoding, line.parts = _described(line.result, place)
    for each in line.results.values() if line.results else ():
        each["result"], encoding, parts = _described(each["result"], place)
        each |= {name: said for name, said in (("encoding", encoding), ("parts", parts)) if said}
    return line


def _described(result: Any, place: Callable[[File], str]) -> tuple[Any, str | None, list[PartNote] | None]:
    plain, parts = as_json(result, place)
    return (plain, "base64", None) if isinstance(result, bytes) else (plain, None, parts or None)


def line_for(work: AsyncJob | AsyncTask, input: Raw, key: str, cost: str) -> Line:
    """The line of a job or task that a run has handed back."""
    line = Line(input=input, state="completed", result=None, cost=cost, key=key)
    try:
        line.result = work._outcome()
    except WrongHash:
        raise
    except NoAgreement as error:
        line.state, line.error = "no_agreement", str(error)
        line.results = {str(job): {"result": result} for job, result in error.results.items()}
    except (JobFailed, TaskFailed, BadAttachment) as error:
        line.state, line.error = "failed", str(error)
    if isinstance(work, AsyncTask):
        line.task, line.checked, line.parts = work.id, work._is_confirmed, []
        return line
    line.job, line.checked, line.worker = work.id, work.checked, work.worker
    if work._result is not None and has_parts(work._result):
        line.parts = []
    if work._others:
        line.other_jobs = tuple(job.id for job in work._others)
    if work.state != "completed":
        line.state, line.result = work.state, None
        line.error = line.error or f"the result of job {work.id} is disputed."
    return line
