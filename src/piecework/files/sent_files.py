"""What a file or a stream that the user names is sent as."""

import atexit
import os
import shutil
import stat
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

from piecework.protocol.errors import Refused
from piecework.protocol.files import File
from piecework.protocol.limits import MAX_ATTACHMENT_BYTES


def bytes_or_file(path: Path, *, as_file: bool = False) -> bytes | File:
    """Its bytes if they fit an attachment, and otherwise a `File`. `-` is stdin."""
    is_stdin = str(path) == "-"
    if not is_stdin and path.is_file() and (as_file or path.stat().st_size > MAX_ATTACHMENT_BYTES):
        return File(path)
    with nullcontext(sys.stdin.buffer) if is_stdin else path.open("rb") as stream:
        content = stream.read(MAX_ATTACHMENT_BYTES + 1)
        if len(content) <= MAX_ATTACHMENT_BYTES:
            if not as_file:
                return content
        elif stat.S_ISCHR(os.fstat(stream.fileno()).st_mode):
            raise Refused("too_large", f"{path} is over the limit of 8 MiB for a device, which may never end.")
        # A stream can be read only once, and an upload may have to begin again.
        copy = tempfile.NamedTemporaryFile(prefix="piecework-")  # noqa: SIM115 (it lasts as long as the process)
        atexit.register(copy.close)
        copy.write(content)
        shutil.copyfileobj(stream, copy)
        copy.flush()
        return File(copy.name, name="stdin")
