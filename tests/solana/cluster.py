"""What a cluster adds to LiteSVM: blocks, a running clock, expiring blockhashes, finality and forks."""

import time
from collections import deque
from dataclasses import dataclass, field

from solders.account import Account
from solders.hash import Hash
from solders.system_program import ID as SYSTEM_PROGRAM
from solders.sysvar import CLOCK
from solders.transaction_metadata import FailedTransactionMetadata

from tests.solana.svm import new_svm, set_time

BLOCK_S = 0.4
BLOCKHASH_LIFE = 150


@dataclass
class Block:
    slot: int
    made_at: float = field(default_factory=time.monotonic)
    hash: Hash = field(default_factory=Hash.new_unique)
    replaced: dict = field(default_factory=dict)


class Cluster:
    """A block is confirmed at once, and final `lag_s` later. Set that to `math.inf` to hold finality back."""

    def __init__(self):
        self.svm = new_svm().with_blockhash_check(False)
        self.genesis = str(Hash.new_unique())
        self.lag_s = 0.0
        self.outcomes = {}
        self._ahead_s = 0
        self._open = deque()
        self._final = Block(self.svm.get_clock().slot)
        self._hash_slots = {self._final.hash: self._final.slot}
        self._slot = self._final.slot
        set_time(self.svm, int(time.time()))

    def tip(self, final):
        return self._final if final or not self._open else self._open[-1]

    def tick(self):
        """Catch up with real time."""
        if time.monotonic() - self.tip(final=False).made_at >= BLOCK_S:
            self.add_block()
        while self._open and time.monotonic() - self._open[0].made_at >= self.lag_s:
            self._final = self._open.popleft()

    def add_block(self, *, slots=1, seconds=0, changing=()):
        self._slot += slots
        self._ahead_s += seconds
        block = Block(self._slot, replaced={key: self.svm.get_account(key) for key in (CLOCK, *changing)})
        self._open.append(block)
        self._hash_slots[block.hash] = block.slot
        self.svm.warp_to_slot(block.slot)
        set_time(self.svm, int(time.time()) + self._ahead_s)

    def roll_back(self):
        """Lose the blocks that are not final, as when another fork wins."""
        while self._open:
            for key, account in self._open.pop().replaced.items():
                if key != CLOCK and account != self.svm.get_account(key):
                    self.svm.set_account(key, account or Account(0, b"", SYSTEM_PROGRAM))
        self.outcomes = {key: outcome for key, outcome in self.outcomes.items() if outcome[0] <= self._final.slot}
        self.add_block()

    def account(self, key, final):
        earlier = (block.replaced[key] for block in self._open if final and key in block.replaced)
        account = next(earlier, self.svm.get_account(key))
        return account if account and account.lamports else None

    def is_recent(self, blockhash):
        return blockhash in self._hash_slots and self._slot < self._hash_slots[blockhash] + BLOCKHASH_LIFE

    def execute(self, transaction):
        self.add_block(changing=transaction.message.account_keys)
        result = self.svm.send_transaction(transaction)
        self.outcomes[transaction.signatures[0]] = (
            self._slot,
            result if isinstance(result, FailedTransactionMetadata) else None,
        )
        # A program can be called only from the slot after its deployment.
        self.add_block()
