"""The real engine on in-memory SQLite, with a clock that moves only when it is told to."""

import itertools
from collections.abc import Coroutine, Sequence
from hashlib import sha256
from typing import Any, Final, Self, TypeVar

from msgspec.structs import asdict

from piecework.client.blocking import Market
from piecework.client.market import connect_async
from piecework.client.sandboxing import SCHEME
from piecework.engine.clock import StillClock
from piecework.engine.embedded import Embedded
from piecework.engine.engine import Settings
from piecework.engine.founding import Founding
from piecework.engine.node import Node
from piecework.protocol.instructions import Instruction
from piecework.protocol.keys import Key
from piecework.protocol.limits import MAX_PAGE, MINUTE
from piecework.protocol.queries import GetLedger, ListJobs, ListTasks
from piecework.protocol.transactions import Outcome, sign
from piecework.store.sqlite import IN_MEMORY

T = TypeVar("T")

_START_MS: Final = 1_800_000_000_000
_numbers = itertools.count(1)


class Sandbox:
    """An empty market: no queue, no money and no crank. `database` puts it somewhere other than in memory."""

    def __init__(self, database: str = IN_MEMORY, *, start_ms: int = _START_MS) -> None:
        # What `connect` and `Worker` take as `url`, in this process.
        self.url = f"{SCHEME}{next(_numbers)}"
        self._clock = StillClock(start_ms)
        self._clients: dict[str, Market] = {}
        founding = Founding(self.key("operator"), self.key("node"))
        node = Node(database, Settings(sandbox=True), node_key=founding.node, found=lambda: founding, clock=self._clock)
        self._market = Embedded.acquire(self.url, node)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._clients:
            self._clients.popitem()[1].close()
        self._market.release()

    @staticmethod
    def key(name: str) -> Key:
        """The key of `name`, which anybody can work out."""
        return Key(sha256(f"piecework sandbox {name}".encode()).digest())

    def client(self, name: str) -> Market:
        """The client of `name`. "operator" and "node" are the market's own."""
        if name not in self._clients:
            self._clients[name] = Market(connect_async(self.url, self.key(name)), self._market.thread)
        return self._clients[name]

    @property
    def now(self) -> int:
        return self._clock.now_ms()

    def advance(self, *, ms: int) -> None:
        self._clock.catch_up(self.now + ms)

    def restart(self) -> None:
        """Lose what is in memory and recover, as after a crash."""
        self._market.thread.run(self._market.node.reload())

    def checkpoint(self) -> None:
        """Bring the tables up to date now. Left alone, they follow a second behind."""
        self._market.thread.run(self._market.node.service().catch_up())

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the engine's own event loop, where no other thread decides what happens first."""
        return self._market.thread.run(coroutine)

    def send_once(self, name: str, instructions: Sequence[Instruction]) -> list[Outcome]:
        """Send one transaction. Where a client would wait and try again, this raises `Refused` with the code `busy`."""
        service = self._market.node.service()
        envelope = sign(self.key(name), service.engine.market.genesis.id, self.now + MINUTE, instructions)
        return self._market.thread.run(service.submit(envelope, None)).outcomes

    def log_bytes(self) -> int:
        """The size of the log's entries and their history, as they are stored."""
        return self._market.thread.run(self._market.node.service().slow.run(lambda store: store.log.size()))

    def snapshot(self) -> dict[str, Any]:
        """Every balance, job and task, in base units."""
        read = self.client("operator").read
        ledger = read(GetLedger())
        jobs = [job for ids in _pages(ledger.totals.last_job) for job in read(ListJobs(ids=ids)).jobs]
        tasks = [task for ids in _pages(ledger.totals.last_task) for task in read(ListTasks(ids=ids)).tasks]
        staked = [worker for worker in ledger.workers if worker.registered]
        return {
            "supply": ledger.totals.supply,
            "outage_ms": ledger.totals.outage_ms,
            "wallets": {account.address: account.wallet for account in ledger.accounts},
            "vaults": {queue.name: queue.vault for queue in ledger.queues},
            "stakes": {
                queue.name: {worker.address: worker.stake for worker in staked if worker.queue == queue.name}
                for queue in ledger.queues
            },
            "accounts": {account.address: asdict(account) for account in ledger.accounts},
            "queues": {queue.name: asdict(queue) for queue in ledger.queues},
            "workers": {(worker.queue, worker.address): asdict(worker) for worker in ledger.workers},
            "jobs": {job.id: asdict(job) for job in jobs},
            "tasks": {task.id: asdict(task) | {"jobs": list(task.jobs)} for task in tasks},
        }


def _pages(last: int) -> list[tuple[int, ...]]:
    return [tuple(range(first, min(first + MAX_PAGE, last + 1))) for first in range(1, last + 1, MAX_PAGE)]
