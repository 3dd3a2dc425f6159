"""A user's program as the check of a run."""

import asyncio
import os
import shlex
import shutil
import tempfile
from typing import IO, Any

import msgspec

from piecework.client.options import Check
from piecework.files.saved_values import as_json
from piecework.protocol.errors import PieceworkError, UsageError


def program_check(command: str) -> Check:
    """The program gets `{"input", "result"}` on stdin, and passes the result by exiting with 0. No shell runs it."""
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise UsageError(f"cannot read the command of --check: {error}.") from None
    if not words or shutil.which(words[0]) is None:
        raise UsageError(f"--check needs a program that can be run, and {command!r} does not begin with one.")

    async def check(payload: Any, result: Any) -> bool:
        # A pipe would break if the program ended without reading it.
        with tempfile.TemporaryFile() as stdin:
            await asyncio.to_thread(_write_pair, stdin, payload, result)
            # What it prints goes to stderr, since stdout may be carrying the results.
            program = await asyncio.create_subprocess_exec(*words, stdin=stdin, stdout=2)
        try:
            await program.wait()
        finally:
            if program.returncode is None:
                program.kill()
        if (code := await program.wait()) < 0 or code in (126, 127):
            raise PieceworkError(f"the check was killed or could not run (status {code}), so nothing more was judged.")
        return code == 0

    return check


def _write_pair(file: IO[bytes], payload: Any, result: Any) -> None:
    file.write(msgspec.json.encode(_described("input", payload) | _described("result", result)) + b"\n")
    file.seek(0)


def _described(name: str, value: Any) -> dict[str, Any]:
    plain, parts = as_json(value, os.fspath)
    if isinstance(value, bytes):
        return {name: plain, f"{name}_encoding": "base64"}
    return {name: plain} | ({f"{name}_parts": parts} if parts else {})
