"""The record of stored files: whose each is, which attachments name it, and when it may go."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Final, NamedTuple, cast

from piecework.protocol.attachments import FileRef, StoredRole
from piecework.protocol.file_requests import DEFAULT_FILE_QUOTA
from piecework.protocol.limits import MINUTE
from piecework.store.database import Database, Write
from piecework.store.schema import DISCARDED_BLOBS, FILE_LOCATION, FILE_USES, FILES

# A file outlives its last job by this much, so that jobs which are posted one after another share one upload.
KEPT_AFTER_USE_MS: Final = MINUTE
# The `due_ms` of a file that is known to be in use.
NEVER: Final = 2**62
# Every file counts for at least this much of a quota, which so bounds their number too.
LEAST_CHARGE: Final = 64 * 1024

_PAGE_ROWS: Final = 256


class StoredFile(NamedTuple):
    """One account's copy of a file. At `due_ms` it goes, unless an attachment names it."""

    name: str
    blob: str
    size: int
    charged_to: str
    # 0 while it is being uploaded.
    is_stored: int
    due_ms: int

    @property
    def ref(self) -> FileRef:
        return FileRef(bytes.fromhex(self.name.partition(" ")[0]), self.size)

    @property
    def owner(self) -> str:
        return self.name.rpartition(" ")[2]

    @property
    def charge(self) -> int:
        return max(self.size, LEAST_CHARGE)


def file_name(ref: FileRef, owner: str) -> str:
    """With the owner in it, nobody finds another's file by its hash."""
    return f"{ref.sha256.hex()} {ref.size} {owner}"


def _holder(role: StoredRole, id: int) -> str:
    # Padded, so that the order of the text is that of the ids.
    return f"{role} {id:020}"


def _attachment(holder: str) -> tuple[StoredRole, int]:
    role, id = holder.split()
    return cast(StoredRole, role), int(id)


def _any_owner(ref: FileRef) -> tuple[str, str]:
    return file_name(ref, ""), file_name(ref, "~")


class FileTables:
    """Reads the tables. A database of an earlier release has none of them until it is served."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def exist(self) -> bool:
        return FILES.name in self._database.tables()

    def location(self) -> str:
        """Where the blobs are. Empty for the database's default."""
        rows = self._database.query("SELECT location FROM file_location") if self.exist() else []
        return str(rows[0][0]) if rows else ""

    def set_location(self, location: str) -> None:
        write = Write()
        write.insert(FILE_LOCATION, [(1, location)])
        self._database.write(write)

    def has_any(self) -> bool:
        return self.exist() and bool(self._database.query("SELECT 1 FROM files WHERE is_stored = 1 LIMIT 1"))

    def find(self, names: Collection[str]) -> list[StoredFile]:
        return [StoredFile(*row) for row in self._database.find(FILES, list(names))]

    def named_by(self, role: StoredRole, id: int, ref: FileRef) -> StoredFile | None:
        sql = "SELECT name FROM file_uses WHERE holder = ? AND name > ? AND name < ?"
        names = [name for (name,) in self._database.query(sql, _holder(role, id), *_any_owner(ref))]
        return next(iter(self.find(names)), None)

    def all_named_by(self, role: StoredRole, id: int) -> list[StoredFile]:
        return self.find([name for _, name in self._database.find(FILE_USES, [_holder(role, id)])])

    def some_holders(self, ref: FileRef) -> list[tuple[StoredRole, int]]:
        """Attachments that name this content, whoever stored it."""
        sql = f"SELECT holder FROM file_uses WHERE name > ? AND name < ? LIMIT {_PAGE_ROWS}"
        return [_attachment(holder) for (holder,) in self._database.query(sql, *_any_owner(ref))]

    def is_used(self, file: StoredFile) -> bool:
        return bool(self._database.query("SELECT 1 FROM file_uses WHERE name = ? LIMIT 1", file.name))

    def due(self, by_ms: int, charged_to: str | None = None) -> list[StoredFile]:
        """A page of the files that are due by then, the earliest first."""
        condition, params = ("charged_to = ? AND", [charged_to]) if charged_to else ("", [])
        sql = f"SELECT * FROM files WHERE {condition} due_ms <= ? ORDER BY due_ms LIMIT {_PAGE_ROWS}"
        return [StoredFile(*row) for row in self._database.query(sql, *params, by_ms)]

    def discarded(self) -> list[str]:
        return [blob for (blob,) in self._database.query(f"SELECT blob FROM discarded_blobs LIMIT {_PAGE_ROWS}")]

    def each(self) -> Iterator[StoredFile]:
        return (StoredFile(*row) for rows in self._database.pages(FILES) for row in rows)


class FileLedger(FileTables):
    """The writer's side. It keeps each account's total in memory, which is dropped if a write fails."""

    def __init__(self, database: Database) -> None:
        super().__init__(database)
        self.quota = DEFAULT_FILE_QUOTA
        charge = f"CASE WHEN size > {LEAST_CHARGE} THEN size ELSE {LEAST_CHARGE} END"
        totals = database.query(f"SELECT charged_to, SUM({charge}) FROM files GROUP BY charged_to")
        self.charged = Counter({account: int(total) for account, total in totals})
        # No later id has a file, so closing jobs costs nothing in a market that does not use them.
        self._highest: dict[StoredRole, int] = {}
        sql = "SELECT holder FROM file_uses WHERE holder > ? AND holder < ? ORDER BY holder DESC LIMIT 1"
        for role in ("payloads", "results", "task_payloads", "schedule_payloads"):
            self._highest.update(_attachment(holder) for (holder,) in database.query(sql, f"{role} ", f"{role} ~"))

    def add(self, file: StoredFile) -> None:
        self.save([file])
        self.charged[file.charged_to] += file.charge

    def save(self, files: Iterable[StoredFile]) -> None:
        write = Write()
        write.insert(FILES, list(files))
        self._database.write(write)

    def drop_unused(self, files: list[StoredFile]) -> list[StoredFile]:
        """Forget those of `files` that no attachment names, and return them. Their blobs are noted for deletion."""
        write, dropped = Write(), [file for file in files if not self.is_used(file)]
        names = {file.name for file in dropped}
        write.delete(FILES, list(names))
        write.insert(FILES, [file._replace(due_ms=NEVER) for file in files if file.name not in names])
        blobs = {file.blob for file in dropped}
        write.insert(DISCARDED_BLOBS, [(blob,) for blob in blobs if names.issuperset(self._sharing(blob))])
        self._database.write(write)
        for file in dropped:
            self.charged[file.charged_to] -= file.charge
        return dropped

    def discard_if_unshared(self, blob: str) -> None:
        if not self._sharing(blob):
            write = Write()
            write.insert(DISCARDED_BLOBS, [(blob,)])
            self._database.write(write)

    def _sharing(self, blob: str) -> list[str]:
        return [name for (name,) in self._database.query("SELECT name FROM files WHERE blob = ?", blob)]

    def forget_discarded(self, blobs: list[str]) -> None:
        write = Write()
        write.delete(DISCARDED_BLOBS, blobs)
        self._database.write(write)

    def note_uses(self, write: Write, role: StoredRole, uses: Mapping[int, Collection[str]]) -> None:
        write.insert(FILE_USES, [(_holder(role, id), name) for id, names in uses.items() for name in names])
        self._highest[role] = max([self._highest.get(role, 0), *uses])

    def ended_uses(self, write: Write, role: StoredRole, changes: Mapping[int, bytes | None]) -> set[str]:
        """Delete the uses of the attachments that `changes` deletes. Returns the names of their files."""
        highest = self._highest.get(role)
        if not highest or min(changes, default=0) > highest:
            return set()
        gone = [_holder(role, id) for id, attachment in changes.items() if attachment is None and id <= highest]
        uses = self._database.find(FILE_USES, gone)
        write.delete(FILE_USES, list({holder for holder, _ in uses}))
        return {name for _, name in uses}

    def recharged(self, file: StoredFile, account: str) -> StoredFile:
        self.charged[file.charged_to] -= file.charge
        self.charged[account] += file.charge
        return file._replace(charged_to=account)
