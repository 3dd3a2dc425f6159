"""Checking that every file which an attachment names is stored whole."""

from collections.abc import Iterator
from hashlib import sha256

from piecework.protocol.attachments import FileRef, StoredRole, files_of, has_parts
from piecework.store.blobs import Blobs
from piecework.store.files import FileTables, StoredFile
from piecework.store.store import Store


def file_complaints(store: Store, blobs: Blobs) -> Iterator[str]:
    """The attachments have been held to the log, so the hashes in them are those that were signed."""
    tables = FileTables(store.database)
    checked: set[tuple[str, FileRef]] = set()
    for role, id, ref in _named(store):
        about = f"the file {ref.sha256.hex()} in {role} of {id}"
        file = tables.named_by(role, id, ref)
        if file is None:
            yield f"{about} is not on record."
        elif (file.blob, ref) not in checked:
            checked.add((file.blob, ref))
            try:
                if _hash(blobs, file) != ref.sha256:
                    yield f"{about} does not match its hash. It is {file.blob} in {blobs.name}."
            except FileNotFoundError:
                yield f"{about} is missing or cut short. It should be {file.blob} in {blobs.name}."


def _named(store: Store) -> Iterator[tuple[StoredRole, int, FileRef]]:
    for role, table in store.attachment_tables().items():
        for id, refs in table.each(lambda attachment: files_of(attachment) if has_parts(attachment) else []):
            for ref in refs:
                yield role, id, ref


def _hash(blobs: Blobs, file: StoredFile) -> bytes:
    hash = sha256()
    for piece in blobs.pieces(file.blob, file.size):
        hash.update(piece)
    return hash.digest()
