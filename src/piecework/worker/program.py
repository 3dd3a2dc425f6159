"""Any program as a handler: the payload on its stdin, and its stdout as the result."""

import os
import selectors
import shutil
import signal
import subprocess
from collections.abc import Sequence
from typing import Any, Final, Literal

import msgspec

from piecework.protocol.attachments import HEADER_BYTES
from piecework.protocol.errors import PieceworkError
from piecework.protocol.limits import MAX_ATTACHMENT_BYTES, MAX_REASON_CHARS
from piecework.protocol.records import Job

Output = Literal["text", "json", "bytes"]

_BLOCK_BYTES: Final = 1 << 16
_POLL_S: Final = 0.01
_TAIL_BYTES: Final = MAX_REASON_CHARS - 200


def ending(status: int) -> str:
    """How a process ended, from its return code."""
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"


class Program:
    """It runs in the process group of a handler's process, which is killed as a whole at the deadline."""

    def __init__(self, command: Sequence[str], output: Output = "text") -> None:
        if (path := shutil.which(command[0])) is None:
            raise PieceworkError(
                f"there is no program {command[0]!r} to run. No shell is used: for one, write -- sh -c 'COMMAND'"
            )
        self._command, self._path, self._output = list(command), path, output

    def __call__(self, work: tuple[Job, bytes | None]) -> Any:
        """It takes the attachment and not its value, so that JSON reaches the program as its creator wrote it."""
        job, payload = work
        os.environ.update(PIECEWORK_JOB_ID=str(job.id), PIECEWORK_JOB_ATTEMPT=str(job.attempt))
        pipe = subprocess.PIPE
        with subprocess.Popen(self._command, executable=self._path, stdin=pipe, stdout=pipe, stderr=pipe) as process:
            try:
                output, errors = _converse(process, memoryview(payload or b"")[HEADER_BYTES:])
            except BaseException:
                process.kill()
                raise
        if process.returncode:
            said = (errors.strip() or output[-_TAIL_BYTES:]).decode(errors="replace").strip()
            raise PieceworkError(f"the program {ending(process.returncode)}" + (f": {said}" if said else "."))
        try:
            if self._output == "json":
                return msgspec.json.decode(output)
            return output.decode() if self._output == "text" else output
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise PieceworkError(f"the program's output is not {self._output}: {error}. See --output.") from None


def _converse(process: subprocess.Popen[bytes], unsent: memoryview) -> tuple[bytes, bytes]:
    """Its stdout and the tail of its stderr. `communicate` would keep all of both, however much that is.

    Like a shell's `$(...)`, it waits for the program to exit and for stdout to close. What the program left running
    may keep stdin and stderr open for longer.
    """
    assert process.stdin and process.stdout and process.stderr
    output, errors = bytearray(), b""
    os.set_blocking(process.stdin.fileno(), False)
    with selectors.PollSelector() as selector:
        selector.register(process.stdin, selectors.EVENT_WRITE)
        selector.register(process.stdout, selectors.EVENT_READ)
        selector.register(process.stderr, selectors.EVENT_READ)
        has_output, has_ended = True, False
        while selector.get_map() and not has_ended:
            # One more pass after its end reads what is left in the pipe of stderr.
            has_ended = not has_output and process.poll() is not None
            for key, _ in selector.select(None if has_output else 0 if has_ended else _POLL_S):
                if key.fileobj is process.stdin:
                    if not (unsent := _feed(key.fd, unsent)):
                        selector.unregister(key.fileobj)
                        process.stdin.close()
                elif not (block := os.read(key.fd, _BLOCK_BYTES)):
                    selector.unregister(key.fileobj)
                    has_output &= key.fileobj is not process.stdout
                elif key.fileobj is process.stderr:
                    errors = (errors + block)[-_TAIL_BYTES:]
                else:
                    output += block
            if len(output) > MAX_ATTACHMENT_BYTES:
                raise PieceworkError("the program wrote more than the limit of 8 MiB for a result.")
    return bytes(output), errors


def _feed(descriptor: int, unsent: memoryview) -> memoryview:
    try:
        return unsent[os.write(descriptor, unsent[:_BLOCK_BYTES]) :]
    except BrokenPipeError:
        # A program need not read its input.
        return unsent[:0]
