"""The heads that a market's node has signed for this user. They catch a rewritten history, and prove it."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Final

import msgspec

from piecework.local.home import home, private_folder
from piecework.protocol.log import Head
from piecework.protocol.records import Genesis

_TAIL_BYTES: Final = 4096

_decode = msgspec.json.Decoder(Head).decode


class Heads:
    """A file with a head on each line. Lines are only added, since any of them may turn out to be the evidence."""

    def __init__(self, genesis: Genesis, path: Path | None = None) -> None:
        self._genesis = genesis
        self.path = path or home() / "heads" / f"{bytes.fromhex(genesis.id).hex()}.jsonl"
        self.latest = self._saved = max(self._read(tail_only=True), key=lambda head: head.position, default=None)

    def all(self) -> list[Head]:
        return self._read(tail_only=False)

    def _read(self, *, tail_only: bool) -> list[Head]:
        heads = []
        with suppress(OSError), self.path.open("rb") as file:
            if tail_only:
                file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            for line in file:
                # The tail starts within a line, and a kill can end the file within one.
                with suppress(msgspec.DecodeError):
                    heads.append(_decode(line))
        return heads

    def note(self, head: Head) -> None:
        if self.latest is None or head.position > self.latest.position:
            self.latest = head

    def save(self) -> None:
        if self.latest is None or self.latest is self._saved or not self.latest.is_signed_for(self._genesis):
            return
        # A worker may well run with no home that it can write to.
        with suppress(OSError), (private_folder("heads") / self.path.name).open("ab") as file:
            file.write(msgspec.json.encode(self.latest) + b"\n")
        self._saved = self.latest
