"""What a witness has seen and when, which it could not work out again after a restart."""

from pathlib import Path
from typing import Final

from msgspec import Struct, field

from piecework.protocol.log import NO_ENTRY
from piecework.solana.clock import Moment
from piecework.solana.files import RootFiles, read_record, write_record
from piecework.solana.tree import Root

_MARKS_KEPT: Final = 8


class Dated(Struct, kw_only=True):
    """Something that a witness has known of since a certain moment."""

    since_s: int
    since_slot: int | None = None

    @property
    def since(self) -> Moment:
        return Moment.at(self.since_s, self.since_slot)


class Mark(Dated):
    """The root that the log gives at a marked entry. It is as old as the mark, or as the oldest thing that it lacks."""

    root: Root
    # A relayed transaction or a final deposit that the log should have had by this mark, in words.
    lacks: str | None
    # Whether its leaves have been found to agree with the receipts.
    backed: bool = False


class UncreditedDeposit(Dated):
    """A holder's total of final deposits, which the log has not credited."""

    total: int


class Sighting(Struct):
    """When this witness first saw the pending root, which is known by its deadline."""

    deadline: Moment
    first_seen: Moment


class Observations(Struct):
    position: int = 0
    hash: bytes = NO_ENTRY
    # The log was last known to have no later entry at this time.
    quiet_ms: int = 0
    clock_fault: str | None = None
    marks: list[Mark] = []
    uncredited: dict[str, UncreditedDeposit] = field(default_factory=dict, name="debts")
    sighting: Sighting | None = None


class Journal:
    """A witness's folder: its observations, and the leaves of the marks that it keeps."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "journal.json"
        self.seen = read_record(self.path, Observations) or Observations()
        self.files = RootFiles(folder, "leaves")

    def save(self) -> None:
        write_record(self.path, self.seen)

    def mark_for(self, root: Root) -> Mark | None:
        return next((mark for mark in self.seen.marks if mark.root == root), None)

    def add(self, mark: Mark, on_chain: list[Root | None]) -> None:
        """Keep the latest marks and those whose roots are on the chain, with their leaves."""
        marks = [*self.seen.marks, mark]
        self.seen.marks = [old for old in marks[:-_MARKS_KEPT] if old.root in on_chain] + marks[-_MARKS_KEPT:]
        self.seen.position, self.seen.hash = mark.root.position, mark.root.head
        self.save()
        self.files.keep_only([*on_chain, *(kept.root for kept in self.seen.marks)])
