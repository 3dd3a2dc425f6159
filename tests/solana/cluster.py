"""What a cluster adds to LiteSVM: blocks, a running clock, expiring blockhashes, finality, forks and halts."""

import itertools
import math
import time
from dataclasses import dataclass, field

from solders.account import Account
from solders.hash import Hash
from solders.system_program import ID as SYSTEM_PROGRAM
from solders.sysvar import CLOCK
from solders.transaction_metadata import FailedTransactionMetadata

from tests.solana.svm import new_svm, set_time

SLOT_S = 0.4
# In blocks: how long a blockhash is good, and how long a node without history knows of a transaction.
BLOCKHASH_LIFE, STATUS_LIFE = 150, 300


@dataclass
class Block:
    slot: int
    height: int
    made_at: float = field(default_factory=time.monotonic)
    final_at: float = math.inf
    hash: Hash = field(default_factory=Hash.new_unique)
    # The accounts that it changed, as they were before.
    replaced: dict = field(default_factory=dict)


class Cluster:
    """A block is confirmed at once, and final `lag_s` later. Set that to `math.inf` to hold finality back."""

    def __init__(self):
        self.svm = new_svm().with_blockhash_check(False)
        self.genesis = str(Hash.new_unique())
        self.lag_s = 0.0
        self.halted_until = 0.0
        # The block and the failure, if any, of each transaction that has landed.
        self.outcomes = {}
        self._ahead_s = self._leap_s = 0
        self._slot = self.svm.get_clock().slot
        self._blocks = [Block(self._slot, 0, made_at=0, final_at=0)]
        self._by_hash = {self._blocks[0].hash: self._blocks[0]}
        set_time(self.svm, int(time.time()))

    @property
    def is_halted(self):
        return time.monotonic() < self.halted_until

    def tip(self, final, seen_at=math.inf):
        """The latest block that a node has, if it has heard nothing since `seen_at`."""
        times = ((block, block.final_at if final else block.made_at) for block in reversed(self._blocks))
        return next(block for block, at in times if at <= seen_at and at != math.inf)

    def tick(self):
        """Catch up with real time."""
        if not self.is_halted and (self._leap_s or time.monotonic() - self._blocks[-1].made_at >= SLOT_S):
            self.add_block(seconds=self._leap_s)
            self._leap_s = 0
        now = time.monotonic()
        for block in self._after(self.tip(final=True)):
            if now - block.made_at >= self.lag_s:
                block.final_at = now

    def halt(self, real_s, leap_s):
        """No block is made for `real_s`. In the one slot that follows, the clock leaps by `leap_s`."""
        self.halted_until, self._leap_s = time.monotonic() + real_s, self._leap_s + leap_s

    def add_block(self, *, blocks=1, seconds=0, changing=()):
        # One slot in twenty is skipped, so a slot is not a block's height.
        self._slot += blocks + blocks // 19
        self._ahead_s += seconds
        replaced = {key: self.svm.get_account(key) for key in (CLOCK, *changing)}
        self._blocks.append(block := Block(self._slot, self._blocks[-1].height + blocks, replaced=replaced))
        self._by_hash[block.hash] = block
        self.svm.warp_to_slot(block.slot)
        set_time(self.svm, int(time.time()) + self._ahead_s)
        return block

    def roll_back(self):
        """Lose the blocks that are not final, as when another fork wins."""
        final = self.tip(final=True)
        while self._blocks[-1] is not final:
            for key, account in self._blocks.pop().replaced.items():
                if account != self.svm.get_account(key):
                    self.svm.set_account(key, account or Account(0, b"", SYSTEM_PROGRAM))
        self.outcomes = {key: outcome for key, outcome in self.outcomes.items() if outcome[0].slot <= final.slot}
        self.add_block()

    def account(self, key, block):
        """As it was at the end of `block`."""
        changes = [later.replaced[key] for later in self._after(block) if key in later.replaced]
        account = changes[-1] if changes else self.svm.get_account(key)
        return account if account and account.lamports else None

    def is_recent(self, blockhash, block):
        made = self._by_hash.get(blockhash)
        return made is not None and made.slot <= block.slot and block.height <= made.height + BLOCKHASH_LIFE

    def execute(self, transaction):
        # A message names every account that it can change, so these are all that a lagging node sees otherwise.
        block = self.add_block(changing=transaction.message.account_keys)
        result = self.svm.send_transaction(transaction)
        failure = result if isinstance(result, FailedTransactionMetadata) else None
        self.outcomes[transaction.signatures[0]] = block, failure
        # A program can be called only from the slot after its deployment.
        self.add_block()

    def _after(self, block):
        """The later blocks, latest first."""
        return itertools.takewhile(lambda later: later is not block, reversed(self._blocks))
