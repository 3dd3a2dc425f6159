"""The server's side of a vault: deposits go into the log, and roots of the balances go onto the chain."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from aiohttp import web

from piecework.engine.commit import Commit
from piecework.engine.engine import Engine
from piecework.engine.node import Node
from piecework.protocol.instructions import CreditDeposit, Instruction, MarkRoot
from piecework.protocol.limits import MAX_INSTRUCTIONS, MINUTE
from piecework.protocol.transactions import Envelope, sign, transaction_id
from piecework.protocol.wording import FROZEN
from piecework.solana import backing
from piecework.solana.accounts import VaultState
from piecework.solana.chain import Chain
from piecework.solana.documents import dump_leaves
from piecework.solana.errors import TransactionExpired, VaultError
from piecework.solana.files import RootFiles, vault_folder
from piecework.solana.peers import WITNESSES_PATH, PeerError, Peers
from piecework.solana.polling import Poller, log
from piecework.solana.routes import get_route, leaves_route
from piecework.solana.transactions import PROPOSAL_FEES
from piecework.solana.tree import Balance, Root, Tree
from piecework.solana.vault import Vault

_ENDED: Final = f"this market has ended: its vault is {FROZEN}"
# Witnesses take a moment to reach a new mark, which is no cause for a warning.
_ROUNDS_TO_CATCH_UP: Final = 5


@dataclass
class _Offer:
    root: Root
    made_s: int
    rounds: int = 0
    posted: bool = False


class Bridge:
    """Credits deposits and posts roots while its node is the writer. Its state follows from the log and the chain."""

    def __init__(self, node: Node, address: str, witnesses: Sequence[str]) -> None:
        self._node = node
        self._address = address
        self._witnesses = list(witnesses)
        self._files = RootFiles(vault_folder(address, "server"), "leaves")
        self._vault: Vault | None = None
        # The engine whose accounts were last compared with the receipts, and what those added up to.
        self._compared: Engine | None = None
        self._deposited = 0
        self._offer: _Offer | None = None
        self._fee_step = 0

    def routes(self) -> list[web.RouteDef]:
        return [leaves_route(self._files), get_route(WITNESSES_PATH, lambda: self._witnesses)]

    def start(self, chain: Chain, poll_s: float) -> asyncio.Task[None]:
        """Go on until cancelled. The market is served even while the chain cannot be reached."""
        self._chain, self._running = chain, asyncio.create_task(self._run(chain, poll_s))
        return self._running

    async def _run(self, chain: Chain, poll_s: float) -> None:
        async with chain, Peers() as self._peers:
            pollers = Poller("credit deposits", self._credit), Poller("post a root", self._post)
            await asyncio.gather(*(poller.run(poll_s) for poller in pollers))

    async def _open(self, engine: Engine) -> Vault:
        if self._vault is None:
            vault = await Vault.open(self._chain, self._address)
            await backing.require_backs(vault, engine.market.genesis)
            self._vault = vault
        engine.witnesses = self._vault.terms.witnesses
        return self._vault

    def _sign(self, engine: Engine, instructions: Sequence[Instruction]) -> Envelope:
        return sign(self._node.key, engine.market.genesis.id, engine.clock.now_ms() + MINUTE, instructions)

    # Deposits

    async def _credit(self) -> None:
        if not self._node.is_writer:
            self._node.reserves = None
            return
        engine = self._node.service().engine
        vault = await self._open(engine)
        state = await vault.state()
        if state.frozen and engine.ended is None:
            engine.ended = _ENDED
            log.error(_ENDED)
        if engine is not self._compared or state.deposited != self._deposited:
            receipts = (await vault.receipts()).values()
            accounts = engine.market.accounts
            due = [
                CreditDeposit(one.owner, one.deposited)
                for one in receipts
                if one.deposited > (accounts[one.owner].credited if one.owner in accounts else 0)
            ]
            # An instruction carries the receipt's total, so one that is sent again credits nothing.
            for start in range(0, 0 if state.frozen else len(due), MAX_INSTRUCTIONS):
                await engine.submit(self._sign(engine, due[start : start + MAX_INSTRUCTIONS]))
            self._compared, self._deposited = engine, sum(one.deposited for one in receipts)
            state = await vault.state()
        with engine.serving() as now_ms:
            self._node.reserves = backing.reserves(engine.market, state, now_ms)

    # Roots

    async def _post(self) -> None:
        if not self._node.is_writer:
            return
        engine = self._node.service().engine
        vault = await self._open(engine)
        state = await vault.state(final=False)
        has_news = engine.market.totals.credited and engine.writer.position > state.root.position
        is_idle_for_long = state.now_s - state.root_since_s >= vault.terms.escape_after_s / 4
        if state.frozen or state.pending or not (has_news or is_idle_for_long):
            return
        offer = self._offer
        if offer is None or state.now_s - offer.made_s >= backing.offer_within_s(vault.terms):
            offer = self._offer = _Offer(await self._publish(engine, vault, state), state.now_s)
        if offer.posted:
            raise VaultError(f"the root for entry {offer.root.position} was vetoed. See: piecework vault status")
        offer.rounds += 1
        ready, objections = await self._ask_witnesses(vault, offer.root)
        if len(ready) < (threshold := vault.terms.threshold):
            if offer.rounds <= _ROUNDS_TO_CATCH_UP:
                return
            raise VaultError(f"{len(ready)} of the {threshold} witnesses needed will sign. {' '.join(objections)}")
        signers, payer = list(ready)[:threshold], self._node.key
        proposal = await vault.draft(offer.root, payer.address, signers, self._fee_step)
        signatures = await asyncio.gather(*(self._peers.endorsement(ready[signer], proposal) for signer in signers))
        # Any other outcome starts again with no priority fee, which is all that witnesses of the first release sign.
        self._fee_step = 0
        try:
            await vault.propose(proposal, payer, dict(zip(signers, signatures, strict=True)))
        except TransactionExpired:
            self._fee_step = min(proposal.fee_step + 1, len(PROPOSAL_FEES) - 1)
            raise
        offer.posted = True
        log.info("proposed the root %s, for entry %d", offer.root.digest.hex(), offer.root.position)

    async def _publish(self, engine: Engine, vault: Vault, state: VaultState) -> Root:
        """Mark an entry, and put its leaves on disk before anybody signs for them."""
        balances, position, head = await self._mark(engine)
        final, last = await vault.state(), self._offer.root if self._offer else None

        def write() -> Root:
            tree = Tree(balances, position=position, head=head)
            self._files.put(tree.root, dump_leaves(tree))
            self._files.keep_only([tree.root, last, state.root, final.root, final.pending])
            return tree.root

        return await asyncio.to_thread(write)

    async def _mark(self, engine: Engine) -> tuple[list[Balance], int, bytes]:
        envelope = self._sign(engine, [MarkRoot()])
        id = transaction_id(envelope.message)
        taken: list[tuple[list[Balance], int, bytes]] = []

        def take(commit: Commit) -> None:
            # By the time that `submit` returns, later entries may have changed the balances.
            if any(seen.id == id for seen in commit.transactions):
                taken.append((list(backing.balances(engine.market)), commit.position, engine.writer.head().hash))

        self._node.observers.append(take)
        try:
            await engine.submit(envelope)
        finally:
            self._node.observers.remove(take)
        return taken[0]

    async def _ask_witnesses(self, vault: Vault, root: Root) -> tuple[dict[str, str], list[str]]:
        """The URLs of the witnesses that would sign, by address, and why the others would not."""
        ready: dict[str, str] = {}
        objections: list[str] = []

        async def ask(url: str) -> None:
            try:
                verdict = await self._peers.verdict(url, root)
            except PeerError as error:
                objections.append(str(error))
                return
            if verdict.witness not in vault.terms.witnesses:
                objections.append(f"{url} is not a witness of this vault.")
            elif verdict.objection is not None:
                objections.append(f"{url} says: {verdict.objection}")
            else:
                ready[verdict.witness] = url

        await asyncio.gather(*map(ask, self._witnesses))
        return ready, sorted(objections)
