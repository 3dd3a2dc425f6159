"""A market on a vault in this process. The test plays its server, honestly or not, and steps its witness."""

import os
import time
from contextlib import AsyncExitStack

from piecework.client.connection import Connection
from piecework.engine.clock import StillClock
from piecework.engine.embedded import Embedded
from piecework.engine.engine import Settings
from piecework.engine.node import Node
from piecework.protocol.instructions import CreditDeposit, MarkRoot
from piecework.solana import backing
from piecework.solana.files import vault_folder
from piecework.solana.tree import Tree
from piecework.solana.witness import Witness
from tests.solana.bare_vault import ALICE, BOB, CAROL, PAYER, WITNESSES, keys
from tests.solana.vaults import new_vault, post_root

OPERATOR, NODE = keys("market", 2)
HONEST, *OTHERS = WITNESSES
DELAY_S = 3600


class ScriptedMarket(AsyncExitStack):
    async def open(self, rpc, chain, database):
        self.rpc, self.mint = rpc, rpc.new_mint()
        for key in ALICE, BOB, CAROL, PAYER, HONEST:
            rpc.fund(key, self.mint, 1000)
        self.vault = await new_vault(rpc, chain, self.mint, WITNESSES)
        founding = await backing.founding(self.vault, OPERATOR, NODE, "USD")
        self.clock = StillClock(time.time_ns() // 1_000_000)
        self.server = Node(database, Settings(), node_key=NODE, found=lambda: founding, clock=self.clock)
        self.url = f"sandbox://{os.urandom(8).hex()}"
        self.embedded = Embedded.acquire(self.url, self.server)
        self.callback(self.embedded.release)
        self._connections = {}
        self.restart_witness()
        return self

    def restart_witness(self, **options):
        self.witness = Witness(self.vault, HONEST, self.url, vault_folder(self.vault.address, "witness"), **options)
        self.push_async_callback(self.witness.close)

    async def connection(self, key):
        if key not in self._connections:
            self._connections[key] = await Connection.open(self.url, key)
            self.push_async_callback(self._connections[key].close)
        return self._connections[key]

    async def send(self, key, instruction):
        (outcome,) = (await (await self.connection(key)).commit([instruction])).outcomes
        return outcome.accepted()

    async def deposit(self, key, amount):
        await self.send(NODE, CreditDeposit(key.address, await self.vault.deposit(key, amount)))

    @property
    def engine(self):
        return self.server.service().engine

    async def mark(self):
        """The true tree at a new mark."""
        await self.send(NODE, MarkRoot())
        head = self.engine.writer.head()
        return Tree(backing.balances(self.engine.market), position=head.position, head=head.hash)

    async def watch(self):
        for poller in self.witness.checks:
            await poller.once()

    async def objection(self, tree):
        await self.watch()
        return (await self.witness.verdict(tree.root)).objection

    async def post(self, tree):
        """Propose it with the signatures of the other witnesses."""
        await post_root(self.vault, tree.root, PAYER, OTHERS)

    async def survives(self, tree):
        """Whether it takes effect once it is posted, with the honest witness watching."""
        await self.post(tree)
        for _ in range(2):
            await self.watch()
            self.rpc.advance(DELAY_S // 2)
        return (await self.vault.state()).root == tree.root
