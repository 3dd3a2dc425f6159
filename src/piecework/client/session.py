"""What a client's handles and runs share."""

import hmac

from piecework.client.connection import Connection
from piecework.client.outbox import Outbox
from piecework.client.tracker import Tracker
from piecework.protocol.attachments import SALT_BYTES, pack
from piecework.protocol.errors import Refused
from piecework.protocol.instructions import Instruction
from piecework.protocol.queries import ListQueues
from piecework.protocol.records import Terms
from piecework.protocol.transactions import Outcome


class Session:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.address = connection.address
        self.token = connection.genesis.token
        self.outbox = Outbox(connection)
        self.tracker = Tracker(connection)
        self._salt_secret = connection.key.derive(f"salts {connection.genesis.id}")
        self._terms: dict[str, Terms] = {}

    async def do(self, instruction: Instruction, attachment: bytes | None = None) -> tuple[Outcome, int]:
        """The outcome of one instruction, and the position that the market had reached. Raises a refusal."""
        (outcome,), receipt = await self.outbox.send([instruction], [attachment] if attachment else [])
        return outcome.accepted(), receipt.committed_at or receipt.position

    async def terms(self, queue: str) -> Terms:
        if queue not in self._terms:
            found = (await self.connection.read(ListQueues(queue))).queues
            if not found:
                raise Refused("not_found", f"there is no queue {queue!r}. See: piecework queue list")
            self._terms[queue] = found[0].terms
        return self._terms[queue]

    def salt_for(self, idempotency_key: str) -> bytes:
        """The same key gives the same salt, so that the same payload gives the same hash."""
        return hmac.digest(self._salt_secret, idempotency_key.encode(), "sha256")[:SALT_BYTES]

    def pack_payload(self, payload: object, idempotency_key: str | None) -> bytes | None:
        if payload is None:
            return None
        if idempotency_key is None:
            return pack(payload)
        return pack(payload, self.salt_for(idempotency_key), sort_keys=True)

    async def close(self) -> None:
        await self.tracker.close()
        await self.outbox.close()
        await self.connection.close()
