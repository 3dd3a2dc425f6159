"""What a witness has seen and when, which it could not work out again after a restart."""

from pathlib import Path
from typing import Final

from msgspec import Struct

from piecework.protocol.log import NO_ENTRY
from piecework.solana.files import Shelf, read_record, write_record
from piecework.solana.tree import Root

_MARKS_KEPT: Final = 8


class Mark(Struct):
    """The root that the log gives at an entry that the node marked."""

    root: Root
    # The chain's time from which it ages: the earliest of its being seen, its entry, and what it lacks.
    since_s: int
    lacks: str | None
    # Whether its leaves have been found to agree with the receipts.
    backed: bool = False


class Debt(Struct):
    """A holder's total of final deposits, which the log has not credited."""

    total: int
    since_s: int


class Notes(Struct):
    position: int = 0
    hash: bytes = NO_ENTRY
    # The log was last known to have no later entry at this time.
    quiet_ms: int = 0
    clock_fault: str | None = None
    marks: list[Mark] = []
    debts: dict[str, Debt] = {}


class Journal:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "journal.json"
        self.notes = read_record(self.path, Notes) or Notes()
        self.shelf = Shelf(folder, "leaves")

    def save(self) -> None:
        write_record(self.path, self.notes)

    def mark_for(self, root: Root) -> Mark | None:
        return next((mark for mark in self.notes.marks if mark.root == root), None)

    def add(self, mark: Mark, on_chain: list[Root | None]) -> None:
        """Keep the latest marks and those whose roots are on the chain, with their leaves."""
        marks = [*self.notes.marks, mark]
        self.notes.marks = [old for old in marks[:-_MARKS_KEPT] if old.root in on_chain] + marks[-_MARKS_KEPT:]
        self.notes.position, self.notes.hash = mark.root.position, mark.root.head
        self.save()
        self.shelf.keep_only([*on_chain, *(kept.root for kept in self.notes.marks)])
