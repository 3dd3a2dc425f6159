"""Gathers concurrent calls into transactions, so that one signature and one round trip serve many."""

import asyncio
from collections import deque
from collections.abc import Sequence
from typing import Final, NamedTuple

from piecework.client.connection import Connection
from piecework.protocol.errors import Refused
from piecework.protocol.instructions import Instruction
from piecework.protocol.limits import MAX_INSTRUCTIONS, MIB
from piecework.protocol.replies import Receipt
from piecework.protocol.transactions import Outcome

# What one call should keep its attachments within. A single attachment may be larger.
BATCH_BYTES: Final = 4 * MIB
_MOST_IN_FLIGHT: Final = 4
# A whole transaction is refused with these for one attachment's files, which must not fail the calls beside it.
ONE_ATTACHMENT_AT_FAULT: Final = ("not_found", "too_large")


class Sent(NamedTuple):
    """One call's outcomes, and the receipt of the whole transaction that carried it."""

    outcomes: list[Outcome]
    receipt: Receipt


class _Call(NamedTuple):
    instructions: Sequence[Instruction]
    attachments: Sequence[bytes]
    records: bool
    answer: asyncio.Future[Sent]


class Outbox:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._calls: deque[_Call] = deque()
        self._senders: set[asyncio.Task[None]] = set()
        # The sender that has not gathered its calls yet.
        self._starting: asyncio.Task[None] | None = None

    async def send(
        self, instructions: Sequence[Instruction], attachments: Sequence[bytes] = (), *, records: bool = False
    ) -> Sent:
        """Commit up to 1,000 instructions, in order and in one transaction. Concurrent calls have no order.

        With `records`, the receipt has the jobs and tasks that the instructions made or acted on.
        """
        answer: asyncio.Future[Sent] = asyncio.get_running_loop().create_future()
        self._calls.append(_Call(instructions, attachments, records, answer))
        self._start_sender()
        return await answer

    async def send_all(self, instructions: Sequence[Instruction]) -> list[Outcome]:
        """Any number of instructions, in order, in as many transactions as it takes."""
        outcomes: list[Outcome] = []
        for start in range(0, len(instructions), MAX_INSTRUCTIONS):
            outcomes += (await self.send(instructions[start : start + MAX_INSTRUCTIONS])).outcomes
        return outcomes

    async def flush(self) -> None:
        """Wait for the transactions that are on their way, whose callers may have been cancelled."""
        if self._senders:
            await asyncio.wait(self._senders)

    async def close(self) -> None:
        while self._calls:
            self._calls.popleft().answer.cancel()
        for sender in self._senders:
            sender.cancel()
        await self.flush()

    def _start_sender(self) -> None:
        if self._calls and self._starting is None and len(self._senders) < _MOST_IN_FLIGHT:
            self._starting = sender = asyncio.create_task(self._send_gathered())
            self._senders.add(sender)
            # `asyncio.run` cancels every task as it ends, even one that has not started, and a run still has to stop.
            sender.add_done_callback(self._sender_ended)

    def _sender_ended(self, sender: asyncio.Task[None]) -> None:
        self._senders.discard(sender)
        if self._starting is sender:
            self._starting = None
        self._start_sender()

    def _gather(self) -> list[_Call]:
        calls: list[_Call] = []
        count = size = 0
        while self._calls and size < BATCH_BYTES:
            call = self._calls[0]
            if calls and count + len(call.instructions) > MAX_INSTRUCTIONS:
                break
            self._calls.popleft()
            if not call.answer.cancelled():
                calls.append(call)
                count += len(call.instructions)
                size += sum(map(len, call.attachments))
        return calls

    async def _send_gathered(self) -> None:
        self._starting = None
        calls = self._gather()
        self._start_sender()
        try:
            if calls:
                await self._commit(calls)
        except asyncio.CancelledError:
            for call in calls:
                call.answer.cancel()
            raise

    async def _commit(self, calls: list[_Call]) -> None:
        instructions = [instruction for call in calls for instruction in call.instructions]
        attachments = [attachment for call in calls for attachment in call.attachments]
        records = any(call.records for call in calls)
        try:
            _hand_out(await self._connection.commit(instructions, attachments, records=records), calls)
        except Exception as error:
            if len(calls) > 1 and isinstance(error, Refused) and error.code in ONE_ATTACHMENT_AT_FAULT:
                await self._commit(calls[: len(calls) // 2])
                await self._commit(calls[len(calls) // 2 :])
            for call in calls:
                if not call.answer.done():
                    call.answer.set_exception(error)


def _hand_out(receipt: Receipt, calls: list[_Call]) -> None:
    start = 0
    for call in calls:
        end = start + len(call.instructions)
        if not call.answer.done():
            call.answer.set_result(Sent(receipt.outcomes[start:end], receipt))
        start = end
