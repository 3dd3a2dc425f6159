"""What the demo does, and what it says about it."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Final

from piecework.client.blocking import Market, connect
from piecework.demo.processes import Processes, temporary_home
from piecework.demo.workers import count_primes
from piecework.local.home import create_key
from piecework.protocol.queries import CountTakers, GetBalance, GetLedger, ListJobs

_QUEUE: Final = "demo"
_WORKERS: Final = ("honest", "upright", "mortal", "liar")
_CREDIT: Final = 100
_PRIMES: Final = (2_000_003, 2_000_029, 2_000_039, 2_000_081, 2_000_083, 2_000_093, 2_000_107, 2_000_113)
_NUMBERS: Final = [small * large for small in _PRIMES for large in (5_000_011, 7_000_003)]
_PRIMES_BELOW: Final = 5_000_000


PrintTable = Callable[[Sequence[str], list[tuple[object, ...]]], None]


def play(print_table: PrintTable) -> None:
    # The demo tells what the run would log.
    logging.getLogger("piecework").setLevel(logging.ERROR)
    with temporary_home() as processes, ExitStack() as clients:
        _tell("Starting a temporary market, a creator and four worker processes.")
        processes.start("server", "serve", "--port", "0")
        url = processes.wait_for("server", r"http://127\.0\.0\.1:\d+(?=\D)")
        operator = clients.enter_context(connect(url, "operator"))
        operator.send("create_queue", queue=_QUEUE, arbiters=[operator.address], min_timeout_ms=1000)
        names = {create_key(name).address: name for name in ("creator", *_WORKERS)}
        for address in names:
            operator.mint(address, _CREDIT)
        for name in _WORKERS:
            processes.start(
                name, "worker", f"piecework.demo.workers:{name}", "--url", url, "--key", name, "--queue", _QUEUE
            )
        for name in _WORKERS:
            processes.wait_for(name, "Working on")
        _tell(f"Each has {_CREDIT} {operator.token.symbol}, and each worker has staked some of it.")

        steps = _Steps(processes, operator, clients.enter_context(connect(url, "creator")), names)
        steps.auction()
        steps.jobs()
        steps.accounts(print_table)


def _tell(line: str) -> None:
    print(line, flush=True)


def _divides(number: int, factor: object) -> bool:
    return isinstance(factor, int) and 1 < factor < number and number % factor == 0


class _Steps:
    def __init__(self, processes: Processes, operator: Market, creator: Market, names: dict[str, str]) -> None:
        self._processes, self._operator, self._creator, self._names = processes, operator, creator, names
        self._show = operator.token.show

    def auction(self) -> None:
        _tell(f"\n1. An auction: how many primes are below {_PRIMES_BELOW:,}? Two of three answers must agree.")
        task = self._creator.auction("primes", _PRIMES_BELOW, price=2, agree=2, bidding=2, rounds=5, queue=_QUEUE)
        answer = task.result()
        for job in task.jobs:
            if job.state in ("completed", "disputed"):
                name = self._names[job.worker or ""]
                _tell(f"   {name} bid {job.reward} and answered {job.result():,}: {job.state}")
        _tell(f"   The answer is {answer:,}.")
        self._arbitrate()

    def jobs(self) -> None:
        _tell(f"\n2. {len(_NUMBERS)} paid jobs: find a number's smallest factor. The creator has written no check.")
        # Each worker has to get a job. The market serves waiting claims in turn, so wait until all have one.
        for _ in range(100):
            if self._creator.read(CountTakers(_QUEUE, "factor", 1)).waiting == len(_WORKERS):
                break
            time.sleep(0.05)
        jobs = list(self._creator.map("factor", _NUMBERS, reward=1, timeout=5, queue=_QUEUE))
        _tell(f"   The run bought {sum(job.checked for job in jobs)} of them again from another worker, and compared.")
        for record in self._creator.read(ListJobs(queue=_QUEUE, kind="factor", states=("disputed",))).jobs:
            lie, name = self._creator.job(record.id), self._names[record.worker or ""]
            _tell(f"   {name} said that {lie.result():,} divides {lie.payload:,}: disputed, and done again")
        for address in self._creator.read(GetBalance(self._creator.address)).blocked:
            _tell(f"   The run blocked {self._names[address]}.")
        for worker in self._creator.read(GetLedger()).workers:
            if worker.expired:
                name = self._names[worker.address]
                fate = "went silent" if self._processes.is_alive(name) else "died"
                _tell(f"   {name} {fate} holding a job. At the deadline it was slashed, and the job went to another.")
        self._arbitrate()
        right = sum(_divides(job.payload, job.result()) for job in jobs)
        _tell(f"   {right} of {len(_NUMBERS)} numbers have a true factor.")

    def _arbitrate(self) -> None:
        """The arbiter does the disputed work itself."""
        for record in self._operator.read(ListJobs(queue=_QUEUE, states=("disputed",))).jobs:
            job = self._operator.job(record.id)
            payload, result = job.payload, job.result()
            wins = _divides(payload, result) if job.kind == "factor" else result == count_primes(payload)
            self._operator.send("resolve_dispute", job=job.id, worker_wins=wins)
            worker = record.worker or ""
            verdict = "is paid" if wins else f"loses {self._show(record.slash)} of its stake"
            _tell(f"   The arbiter checked job {job.id}: {self._names[worker]} {verdict}.")

    def accounts(self, print_table: PrintTable) -> None:
        _tell("\n3. Who earned and lost what, read from the market:\n")
        ledger, token = self._operator.read(GetLedger()), self._operator.token
        workers = {worker.address: worker for worker in ledger.workers}
        accounts = {account.address: account for account in ledger.accounts}
        names = self._names | {self._operator.genesis.node: "crank"}
        rows: list[tuple[object, ...]] = []
        for address, name in names.items():
            account, worker = accounts[address], workers.get(address)
            owned = account.wallet + account.escrowed + (worker.stake if worker else 0)
            change = owned - (token.to_units(_CREDIT) if address in self._names else 0)
            record = (
                (worker.completed, token.to_text(worker.earned), token.to_text(worker.slashed)) if worker else ("",) * 3
            )
            rows.append(
                (name, *record, token.to_text(owned), f"{'-' if change < 0 else '+'}{token.to_text(abs(change))}")
            )
        print_table(("who", "jobs paid", "earned", "slashed", "owns", "change"), rows)
        held = sum(account.wallet for account in ledger.accounts) + sum(queue.vault for queue in ledger.queues)
        _tell(f"\nWallets and vaults hold {self._show(held)} of the {self._show(ledger.totals.supply)} ever minted.")
        _tell("To run a market of your own: piecework serve")
