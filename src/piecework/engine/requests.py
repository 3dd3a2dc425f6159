"""Transactions that have arrived and are not committed yet."""

import asyncio
from collections import deque
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import Any, Final, NamedTuple

from piecework.protocol import attachments
from piecework.protocol.attachments import HEADER_BYTES, SALT_BYTES, FileRef
from piecework.protocol.errors import Refused
from piecework.protocol.instructions import INSTRUCTIONS, ClaimJob, Instruction
from piecework.protocol.limits import MAX_REQUEST_BYTES, MIB
from piecework.protocol.transactions import Envelope, Message, Outcome, read_instructions, transaction_id

# Anyone can make any number of keys, so all keys that are not members count as one party.
STRANGERS: Final = ""
MOST_PER_SIGNER: Final = 64
MOST_BYTES_PER_SIGNER: Final = 64 * MIB
MOST_IN_ALL: Final = 8192
MOST_BYTES_IN_ALL: Final = 512 * MIB
# Each is a row that the commit writes.
MOST_FILES: Final = 20_000
_QUICKLY_CHECKED_BYTES: Final = 256 * 1024
_ATTACHES: Final[dict[type, str | None]] = {declared: declared.attaches for declared in INSTRUCTIONS.values()}
_type_of = itemgetter(slice(SALT_BYTES, HEADER_BYTES))


class Decision(NamedTuple):
    """`position` is None if nothing was logged."""

    outcomes: list[Outcome]
    position: int | None


class Request:
    """One transaction, however many times it was sent."""

    def __init__(self, envelope: Envelope, message: Message, party: str) -> None:
        self.party = party
        self.id = transaction_id(envelope.message)
        self.envelope = envelope
        self.message = message
        self.size = len(envelope.message) + sum(map(len, envelope.attachments))
        self.orders: list[Instruction | Outcome] = []
        # The same, with consecutive instructions of one type grouped.
        self.groups: list[tuple[type, list[Any]]] = []
        self.may_wait = bool(envelope.wait_ms) and not message.lasts
        # Whether a witness of the vault has sent it on.
        self.is_relayed = False
        self.senders: set[asyncio.Future[Decision]] = set()
        self._by_hash: dict[bytes, bytes] = {}
        # The files that the attachments name, by the attachment's hash.
        self.files: dict[bytes, list[FileRef]] = {}

    async def check_attachments(self) -> None:
        if self.size - len(self.envelope.message) <= _QUICKLY_CHECKED_BYTES:
            self._check_attachments()
        else:
            await asyncio.to_thread(self._check_attachments)

    def _check_attachments(self) -> None:
        self._by_hash = attachments.by_hash(self.envelope.attachments)
        if b"p" in map(_type_of, self.envelope.attachments):
            with_parts = (pair for pair in self._by_hash.items() if attachments.has_parts(pair[1]))
            self.files = {hash: attachments.files_of(attachment) for hash, attachment in with_parts}

    def open(self, *, needs_attachments: bool) -> dict[bytes, bytes]:
        """Decode the instructions, and return the attachments by hash once every hash has its own."""
        self.orders = read_instructions(self.envelope.message, self.message)
        self.groups = [(declared, list(group)) for declared, group in groupby(self.orders, type)]
        by_hash, to_store, uses = self._by_hash, 0, 0
        for declared, group in self.groups:
            if (field := _ATTACHES.get(declared)) is None:
                continue
            hashes = list(filter(None, map(attrgetter(field), group)))
            named = list(filter(None, map(by_hash.get, hashes)))
            if needs_attachments and len(named) < len(hashes):
                missing = next(hash for hash in hashes if hash not in by_hash)
                raise Refused("invalid", f"{field} is {missing.hex()}, but no attachment has that hash.")
            for reason in named if field == "reason_hash" else ():
                attachments.require_reason(reason)
            to_store += sum(map(len, named))
            uses += sum(len(self.files.get(hash, ())) for hash in hashes) if self.files else 0
        if self.files and (count := max(uses, sum(map(len, self.files.values())))) > MOST_FILES:
            raise Refused("too_large", f"a transaction names {MOST_FILES:,} files at most, not {count:,}. Split it.")
        if to_store > MAX_REQUEST_BYTES:
            raise Refused(
                "too_large",
                f"counted once for each instruction that names them, the attachments have {to_store:,} bytes, "
                "which is over 32 MiB. Send the instructions in parts.",
            )
        self.size = max(self.size, to_store)
        return by_hash

    def subjects(self, outcomes: list[Outcome]) -> tuple[dict[int, None], dict[int, None]]:
        """The ids of the jobs, and of the tasks, that the instructions made or acted on."""
        # A transaction that was committed before has not been opened.
        orders = self.orders or read_instructions(self.envelope.message, self.message)
        jobs: dict[int, None] = {}
        tasks: dict[int, None] = {}
        for order, outcome in zip(orders, outcomes, strict=True):
            if outcome.code:
                continue
            if job := outcome.job or getattr(order, "job", None):
                jobs[job] = None
            if task := outcome.task or getattr(order, "task", None):
                tasks[task] = None
        return jobs, tasks

    @property
    def waiting_claim(self) -> ClaimJob | None:
        """The claim, if that is all there is and it is to wait for a job."""
        if self.may_wait and len(self.orders) == 1 and isinstance(claim := self.orders[0], ClaimJob) and claim.queue:
            return claim
        return None


class Backlog:
    """A bounded queue of transactions for each signer. They take turns, so one key's flood delays no other."""

    def __init__(self) -> None:
        self._by_signer: dict[str, deque[Request]] = {}
        self._bytes: dict[str, int] = {}
        self._total = self._total_bytes = 0

    def __len__(self) -> int:
        return self._total

    def require_room(self, signer: str) -> None:
        waiting = len(self._by_signer.get(signer, ()))
        if waiting >= MOST_PER_SIGNER or self._bytes.get(signer, 0) >= MOST_BYTES_PER_SIGNER:
            raise Refused("busy", f"this key has {waiting} transactions waiting. Send it again in a moment.")
        # A key with nothing waiting always gets in, or a few floods could shut everyone out.
        if waiting and (self._total >= MOST_IN_ALL or self._total_bytes >= MOST_BYTES_IN_ALL):
            raise Refused("busy", "the market's backlog is full. Send it again in a moment.")

    def add(self, request: Request) -> None:
        signer = request.party
        self._by_signer.setdefault(signer, deque()).append(request)
        self._bytes[signer] = self._bytes.get(signer, 0) + request.size
        self._total += 1
        self._total_bytes += request.size

    def take(self) -> Request:
        signer = next(iter(self._by_signer))
        line = self._by_signer.pop(signer)
        request = line.popleft()
        left = self._bytes.pop(signer) - request.size
        if line:
            self._by_signer[signer], self._bytes[signer] = line, left
        self._total -= 1
        self._total_bytes -= request.size
        return request
