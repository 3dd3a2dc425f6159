"""Any program as a handler: the payload on its stdin or in a file, and its stdout or a file as the result."""

import os
import re
import selectors
import shutil
import signal
import subprocess
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Final, Literal

import msgspec

from piecework.protocol.errors import PieceworkError
from piecework.protocol.files import File
from piecework.protocol.http import MAX_LINE_CHARS
from piecework.protocol.limits import MAX_REASON_CHARS, MIB
from piecework.protocol.parts import MAX_STORED_JSON_BYTES
from piecework.protocol.records import Job
from piecework.worker.context import current_job
from piecework.worker.failures import Reject, Retry
from piecework.worker.logs import log, printable
from piecework.worker.program_files import ProgramFiles, placeholders

Output = Literal["text", "json", "bytes", "file"]

_BLOCK_BYTES: Final = 1 << 16
_POLL_S: Final = 0.01
_TAIL_BYTES: Final = MAX_REASON_CHARS - 200
_RETRY_AFTER_S: Final = 60
_PROGRESS: Final = re.compile(r"\s*([0-9]*\.?[0-9]+)(%?)(?:\s+(.*))?")


def ending(status: int) -> str:
    """How a process ended, from its return code."""
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"


class Program:
    """It runs in the process group of a handler's process, which is killed as a whole at the deadline."""

    def __init__(self, command: Sequence[str], output: Output | None = None) -> None:
        if (path := shutil.which(command[0])) is None:
            raise PieceworkError(
                f"there is no program {command[0]!r} to run. No shell is used: for one, write -- sh -c 'COMMAND'"
            )
        self._command, self._path, self._placeholders = list(command), path, placeholders(command[1:])
        self._output = output or ("file" if "output" in self._placeholders else "text")

    def __call__(self, work: tuple[Job, bytes | None, Any]) -> Any:
        """It takes the job, the payload's attachment and the value in that."""
        job, files = work[0], ProgramFiles(*work[1:])
        command = [self._command[0], *map(files.fill, self._command[1:])]
        os.environ.update(PIECEWORK_JOB_ID=str(job.id), PIECEWORK_JOB_ATTEMPT=str(job.attempt))
        status, output, errors = self._run(command, files)
        if status:
            said = (errors.strip() or output[-_TAIL_BYTES:]).decode(errors="replace").strip()
            reason = f"the program {ending(status)}" + (f": {said}" if said else ".")
            if status == os.EX_TEMPFAIL:
                raise Retry(reason, after=_RETRY_AFTER_S)
            raise Reject(reason) if status == os.EX_DATAERR else PieceworkError(reason)
        if files.output is not None:
            if not Path(files.output).is_file():
                raise Reject("the program succeeded, but wrote no file at {output}.")
            if self._output == "file":
                return files.output
            _require_holdable(files.output.size)
            with files.output.open() as file:
                output = file.read()
        try:
            if self._output == "json":
                return msgspec.json.decode(output)
            return output.decode() if self._output == "text" else output
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise PieceworkError(f"the program's output is not {self._output}: {error}. See --output.") from None

    def _run(self, command: list[str], files: ProgramFiles) -> tuple[int, bytes, bytes]:
        """Its exit status, its stdout, and the tail of its stderr. With `{output}`, stdout is only a tail too."""
        stdin: Any = subprocess.PIPE
        stdout: Any = subprocess.PIPE
        content = b"" if "input" in self._placeholders else files.content
        output, errors = _Tail() if "output" in self._placeholders else _Whole(), _Tail()
        with ExitStack() as held, ExitStack() as handed_over:
            if isinstance(content, File):
                stdin, content = handed_over.enter_context(content.open()), b""
            if self._output == "file" and files.output is None:
                stdout = handed_over.enter_context(files.path_of("output").open("wb"))
            readers, news_ends = dict[int, Callable[[bytes], None]](), []
            for variable, take in (("PIECEWORK_PROGRESS", _send_progress), ("PIECEWORK_LOG", _send_line)):
                ours, its = os.pipe()
                held.callback(os.close, ours)
                handed_over.callback(os.close, its)
                readers[ours] = _Lines(take).add
                news_ends.append(its)
                os.environ[variable] = f"/dev/fd/{its}"
            process = held.enter_context(
                subprocess.Popen(
                    command,
                    executable=self._path,
                    bufsize=0,
                    stdin=stdin,
                    stdout=stdout,
                    stderr=subprocess.PIPE,
                    pass_fds=news_ends,
                )
            )
            handed_over.close()
            pipes = ((process.stdout, output.add), (process.stderr, errors.add))
            try:
                _converse(process, memoryview(content), readers | {pipe.fileno(): add for pipe, add in pipes if pipe})
            except BaseException:
                process.kill()
                raise
            for add in readers.values():
                add(b"")
        return process.returncode, bytes(output.kept), bytes(errors.kept)


class _Whole:
    def __init__(self) -> None:
        self.kept = bytearray()

    def add(self, block: bytes) -> None:
        self.kept += block
        _require_holdable(len(self.kept))


class _Tail(_Whole):
    def add(self, block: bytes) -> None:
        self.kept = (self.kept + block)[-_TAIL_BYTES:]


class _Lines:
    """Hands on each line as it is completed. An empty block completes the last."""

    def __init__(self, take: Callable[[str], None]) -> None:
        self._take, self._rest = take, b""

    def add(self, block: bytes) -> None:
        *lines, rest = (self._rest + (block or b"\n" * bool(self._rest))).split(b"\n")
        self._rest = rest[: 4 * MAX_LINE_CHARS]
        for line in lines:
            self._take(line.decode(errors="replace"))


def _send_line(line: str) -> None:
    current_job().log(line)


def _send_progress(line: str) -> None:
    if found := _PROGRESS.fullmatch(line.rstrip()):
        current_job().progress(float(found[1]) / (100 if found[2] else 1), found[3] or "")
    else:
        log.warning("Progress is a line like `0.4 first pass`, not: %s", printable(line[:100]))


def _require_holdable(size: int) -> None:
    if size > MAX_STORED_JSON_BYTES:
        limit = f"{MAX_STORED_JSON_BYTES // MIB} MiB"
        raise Reject(f"the program wrote more than the limit of {limit} for a value. Its worker needs --output file.")


def _converse(
    process: subprocess.Popen[bytes], unsent: memoryview, readers: dict[int, Callable[[bytes], None]]
) -> None:
    """Feed its stdin, and hand what comes from each descriptor to its reader.

    Like a shell's `$(...)`, it waits for the program to exit and for stdout to close. What the program left running
    may keep the others open for longer.
    """
    with selectors.PollSelector() as selector:
        if process.stdin:
            os.set_blocking(process.stdin.fileno(), False)
            selector.register(process.stdin, selectors.EVENT_WRITE)
        for descriptor in readers:
            selector.register(descriptor, selectors.EVENT_READ)
        stdout, has_ended = process.stdout.fileno() if process.stdout else None, False
        while selector.get_map() and not has_ended:
            # One more pass after its end reads what is left in the pipes.
            has_ended = stdout is None and process.poll() is not None
            for key, _ in selector.select(None if stdout is not None else 0 if has_ended else _POLL_S):
                if process.stdin and key.fileobj is process.stdin:
                    if not (unsent := _feed(key.fd, unsent)):
                        selector.unregister(key.fileobj)
                        process.stdin.close()
                elif block := os.read(key.fd, _BLOCK_BYTES):
                    readers[key.fd](block)
                else:
                    selector.unregister(key.fileobj)
                    stdout = None if key.fd == stdout else stdout


def _feed(descriptor: int, unsent: memoryview) -> memoryview:
    try:
        return unsent[os.write(descriptor, unsent[:_BLOCK_BYTES]) :]
    except BrokenPipeError:
        # A program need not read its input.
        return unsent[:0]
