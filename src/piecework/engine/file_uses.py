"""A commit's part in stored files: an attachment may name only what its signer stored, and then keeps it."""

from collections.abc import Mapping

from piecework.protocol.attachments import FileRef, StoredRole
from piecework.protocol.errors import Refused
from piecework.rules.market import Market
from piecework.store.database import Write
from piecework.store.files import KEPT_AFTER_USE_MS, FileLedger, StoredFile, file_name
from piecework.store.schema import FILES


class FileUses:
    def __init__(self, ledger: FileLedger, market: Market) -> None:
        self._ledger = ledger
        self._market = market
        # For the entry that is being built: the files of each attachment, by its hash.
        self._named: dict[bytes, list[StoredFile]] = {}

    def admit(self, account: str, files: Mapping[bytes, list[FileRef]]) -> None:
        """`files` has those that a transaction names, by the hash of their attachment."""
        wanted = {file_name(ref, account): ref for refs in files.values() for ref in refs}
        found = {file.name: file for file in self._ledger.find(wanted) if file.is_stored}
        for name, ref in wanted.items():
            if name not in found:
                raise Refused(
                    "not_found",
                    f"an attachment names a file of {ref.size:,} bytes with the hash {ref.sha256.hex()}, which this "
                    "account has not stored. Upload it, and send the transaction again.",
                )
        for hash, refs in files.items():
            self._named[hash] = [found[file_name(ref, account)] for ref in dict.fromkeys(refs)]

    def admit_scheduled(self, hash: bytes, schedule: int) -> None:
        """A job that a schedule posts names the schedule's files."""
        if files := self._ledger.all_named_by("schedule_payloads", schedule):
            self._named[hash] = files

    def write(self, write: Write, hashes: Mapping[StoredRole, Mapping[int, bytes | None]]) -> None:
        """Add to a commit what its attachments, given by their hashes, do to the files."""
        ledger, named, self._named = self._ledger, self._named, {}
        changed: dict[str, StoredFile] = {}
        ended = {name for role, changes in hashes.items() for name in ledger.ended_uses(write, role, changes)}
        if not (ended or named):
            return
        for file in ledger.find(ended):
            due_ms = self._market.now_ms + KEPT_AFTER_USE_MS
            changed[file.name] = ledger.recharged(file, file.owner)._replace(due_ms=due_ms)
        for role, changes in hashes.items() if named else ():
            uses = {id: named[hash] for id, hash in changes.items() if hash in named}
            ledger.note_uses(write, role, {id: [file.name for file in files] for id, files in uses.items()})
            for id, files in uses.items() if role == "results" else ():
                # Only the creator can close the job, so the result should fill its quota and not the worker's.
                creator = self._market.jobs[id].creator
                for file in (changed.get(file.name, file) for file in files):
                    if file.charged_to == file.owner and ledger.charged[creator] + file.charge <= ledger.quota:
                        changed[file.name] = ledger.recharged(file, creator)
        write.insert(FILES, list(changed.values()))
