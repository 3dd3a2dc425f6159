"""The hidden file that says which jobs are an output's, for as long as any may be in the market."""

from pathlib import Path

import msgspec
from msgspec import Struct

from piecework.local.atomic import atomic_file
from piecework.protocol.errors import PieceworkError


class RunNote(Struct):
    """Written before anything is posted. The run's jobs or tasks all have ids above `after`."""

    name: str
    after: int
    origin: str
    kind: str
    queue: str
    creator: str


def read_note(path: Path, origin: str, queue: str, creator: str) -> RunNote | None:
    try:
        note = msgspec.json.decode(path.read_bytes(), type=RunNote)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError:
        raise PieceworkError(f"{path} is damaged. Delete it; rows that were under way are paid again.") from None
    if (note.origin, note.queue, note.creator) != (origin, queue, creator):
        raise PieceworkError(
            f"this output belongs to an unfinished run of the kind {note.kind} in queue {note.queue}, by the account "
            f"{note.creator}.\nFinish that run with its market and options, or give another -o. To give up its "
            f"jobs, delete {path}"
        )
    return note


def ensure_note(path: Path, note: RunNote) -> None:
    if not path.exists():
        with atomic_file(path, private=False, draft=path.with_name(f"{path.name}.new")) as file:
            file.write(msgspec.json.encode(note))
