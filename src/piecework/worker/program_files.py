"""What a program is given: its stdin, and the files that `{input}`, `{inputs}` and `{output}` stand for."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Final

import msgspec

from piecework.protocol.attachments import HEADER_BYTES, has_parts
from piecework.protocol.errors import UsageError
from piecework.protocol.files import File, safe_suffix
from piecework.worker.context import current_job
from piecework.worker.scratch import link_or_copy

# A shell's `${input}` is left alone, and doubled braces stand for single ones.
_PLACEHOLDER: Final = re.compile(
    r"\{(?P<literal>\{(?:inputs?|output)\})\}|(?<!\$)\{(?P<name>inputs?|output)\}(?P<suffix>(?:\.[A-Za-z0-9]{1,10})*)"
)

# Files become their paths. Bytes inside a value become base64.
_to_json = msgspec.json.Encoder(
    enc_hook=lambda part: os.fspath(part) if isinstance(part, File) else part.tolist()
).encode


def placeholders(arguments: Sequence[str]) -> set[str]:
    found = {each.group("name", "suffix") for argument in arguments for each in _PLACEHOLDER.finditer(argument)}
    if sum(name == "output" for name, _ in found) > 1:
        raise UsageError("a program has one result, so write {output} with the same extension each time.")
    return {name for name, _ in found if name}


class ProgramFiles:
    """One job's. Of the name that a creator gave a file, only a plain extension reaches the command line."""

    def __init__(self, attachment: bytes | None, payload: Any) -> None:
        self.content: File | bytes | memoryview
        if attachment is None or not has_parts(attachment):
            # JSON reaches the program as its creator wrote it.
            self.content = memoryview(attachment or b"")[HEADER_BYTES:]
        elif isinstance(payload, File | bytes):
            self.content = payload
        else:
            self.content = payload.encode() if isinstance(payload, str) else _to_json(payload)
        self._name = payload.name if isinstance(payload, File) else "output"
        self.output: File | None = None

    def fill(self, argument: str) -> str:
        return _PLACEHOLDER.sub(lambda at: at["literal"] or str(self.path_of(at["name"], at["suffix"])), argument)

    def path_of(self, placeholder: str, suffix: str = "") -> Path:
        job, own_suffix = current_job(), safe_suffix(self._name)
        suffix = suffix or (".json" if placeholder == "inputs" else own_suffix)
        path = job.folder / f"{placeholder}{suffix}"
        if placeholder == "output":
            # The limit on a name's length is in bytes.
            stem = self._name.removesuffix(own_suffix).encode()[:200].decode(errors="ignore")
            self.output = File(path, f"{stem}{suffix}" if stem.strip(".") else path.name)
        elif placeholder == "inputs":
            path.write_bytes(_to_json(job.inputs))
        elif isinstance(self.content, File):
            link_or_copy(Path(self.content), path)
        else:
            path.write_bytes(self.content)
        return path
