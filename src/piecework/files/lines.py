"""A line of the output, and how a finished job or task becomes one."""

import base64
from hashlib import sha256
from typing import Any, Final

import msgspec
from msgspec import Raw, Struct

from piecework.client.errors import JobFailed, NoAgreement, TaskFailed
from piecework.client.job import AsyncJob
from piecework.client.task import AsyncTask
from piecework.protocol.attachments import SALT_BYTES, BadAttachment, WrongHash, pack

DISTRUSTED: Final = "distrusted"
NO_SALT: Final = bytes(SALT_BYTES)


class Line(Struct, kw_only=True, omit_defaults=True, gc=False):
    """`key` is the origin of the result, a dot, and the row's key. `results` are those that did not agree, by job."""

    input: Raw
    state: str
    result: Any
    encoding: str | None = None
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


def row_key(payload: object) -> str:
    """The same for the same payload, whatever the order of its fields. Refuses one that the market would."""
    return fingerprint(pack(payload, NO_SALT, sort_keys=True))


def inline(line: Line) -> Line:
    """JSON cannot hold bytes, and a reader has to be able to tell them from text."""
    if isinstance(line.result, bytes):
        line.result, line.encoding = base64.b64encode(line.result).decode(), "base64"
    return line


def line_for(work: AsyncJob | AsyncTask, input: Raw, key: str, cost: str) -> Line:
    """The line of a job or task that a run has handed back."""
    line = Line(input=input, state="completed", result=None, cost=cost, key=key)
    try:
        line.result = work._outcome()
    except WrongHash:
        raise
    except NoAgreement as error:
        line.state, line.error = "no_agreement", str(error)
        line.results = {str(job): _with_encoding(result) for job, result in error.results.items()}
    except (JobFailed, TaskFailed, BadAttachment) as error:
        line.state, line.error = "failed", str(error)
    if isinstance(work, AsyncTask):
        line.task, line.checked = work.id, work._is_confirmed
        return line
    line.job, line.checked, line.worker = work.id, work.checked, work.worker
    if work._others:
        line.other_jobs = tuple(job.id for job in work._others)
    if work.state != "completed":
        line.state, line.result = work.state, None
        line.error = line.error or f"the result of job {work.id} is disputed."
    return line


def _with_encoding(result: object) -> dict[str, Any]:
    # The encoder writes bytes as base64.
    return {"result": result, "encoding": "base64"} if isinstance(result, bytes) else {"result": result}
