"""Checking that no money has appeared or vanished."""

from collections import Counter

from piecework.protocol.delta import Delta
from piecework.protocol.records import LIVE
from piecework.rules.market import Market


class Holdings:
    """The sum of all wallets and vaults, kept up from each entry's changes."""

    def __init__(self, market: Market) -> None:
        self._wallets: dict[str, int] = {}
        self._vaults: dict[str, int] = {}
        self.total = 0
        self.update(Delta(market.totals, market.accounts, market.queues))

    def update(self, delta: Delta) -> None:
        for address, account in delta.accounts.items():
            self.total += account.wallet - self._wallets.get(address, 0)
            self._wallets[address] = account.wallet
        for name, queue in delta.queues.items():
            self.total += queue.vault - self._vaults.get(name, 0)
            self._vaults[name] = queue.vault


def vault_complaint(market: Market) -> str | None:
    """What is wrong, if a vault does not hold exactly its stakes, rewards, rents, bonds and bidding escrow.

    `market` must hold every unclosed job and task.
    """
    rent = {name: queue.terms.job_rent for name, queue in market.queues.items()}
    owed: Counter[str] = Counter()
    for worker in market.workers.values():
        owed[worker.queue] += worker.stake
    for task in market.tasks.values():
        owed[task.queue] += rent[task.queue] + task.escrow
    for schedule in market.schedules.values():
        owed[schedule.job.queue] += schedule.escrow
    for job in market.jobs.values():
        if job.state not in LIVE:
            owed[job.queue] += rent[job.queue]
        elif not (job.task and job.state == "open"):
            # The job of a standing bid is covered by its task's escrow.
            owed[job.queue] += rent[job.queue] + job.reward + (job.bond if job.state == "disputed" else 0)
    for name, queue in market.queues.items():
        if queue.vault != owed[name]:
            return f"the vault of queue {name} holds {market.show(queue.vault)} and owes {market.show(owed[name])}."
    return None
