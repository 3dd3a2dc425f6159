"""Standard streams that may be closed, on a full disk, or a pipe that nobody reads."""

import errno
import io
import os
import select
import sys
from typing import Any, Final

_STDOUT: Final = "<stdout>"


class _Output(io.FileIO):
    """Its errors carry its name, so that they can be told from those of a socket or another file."""

    ignores_errors = True

    def write(self, data: Any) -> int:
        left = whole = memoryview(data).cast("B")
        try:
            while left:
                if (written := super().write(left)) is None:
                    # Whoever started this process made the descriptor non-blocking.
                    select.select([], [self], [])
                left = left[written:]
        except OSError as error:
            if not self.ignores_errors:
                raise OSError(error.errno, error.strerror, self.name) from None
        return len(whole)


def protect_streams(*, carry_data: bool) -> _Output:
    """Call this before any file is opened. Returns the file beneath `sys.stdout`.

    A message that cannot be written to stderr is dropped, since that must not stop or fail what a command does.
    If stdin and stdout `carry_data`, using a closed one is an error. Otherwise they are treated like stderr.
    """
    # The next socket or database would get a closed stream's number, and whatever is written to that stream.
    # So /dev/null takes its place, opened the wrong way round where using it has to fail.
    modes = (os.O_WRONLY, os.O_RDONLY, os.O_WRONLY) if carry_data else (os.O_RDWR,) * 3
    for stream, mode in zip((sys.stdin, sys.stdout, sys.stderr), modes, strict=True):
        if stream is None:
            os.set_inheritable(os.open(os.devnull, mode), True)
    sys.stdin = sys.stdin or os.fdopen(0, closefd=False)
    stdout, stderr = _Output(1, "w", closefd=False), _Output(2, "w", closefd=False)
    stdout.name, stdout.ignores_errors = _STDOUT, not carry_data
    sys.stdout, sys.stderr = _as_text(stdout, sys.stdout), _as_text(stderr, sys.stderr)
    return stdout


def explain(error: OSError) -> str:
    """The message for a failure of a standard stream, or of any other file."""
    is_closed = error.errno == errno.EBADF
    if error.filename == _STDOUT:
        cause = "it is closed" if is_closed else error.strerror
        return f"cannot write to stdout: {cause}. Whatever the command did before that stays done."
    if is_closed and sys.__stdin__ is None:
        return "cannot read stdin: it is closed."
    return f"{error.filename}: {error.strerror}." if error.filename else str(error)


def _as_text(file: _Output, original: Any) -> io.TextIOWrapper:
    if original is None:
        return io.TextIOWrapper(file, errors="backslashreplace", write_through=True)
    settings = {name: getattr(original, name) for name in ("encoding", "errors", "line_buffering", "write_through")}
    return io.TextIOWrapper(file if original.write_through else io.BufferedWriter(file), **settings)
