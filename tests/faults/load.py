"""The processes that use the market, and their journals."""

import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import piecework
from piecework.local.home import ensure_key
from tests.faults.actors import PATIENCE_S

_ROLES = {
    "ada": "creator",
    "ben": "creator",
    "cy": "quick_worker",
    "di": "slow_worker",
    "eve": "racer",
    "fay": "far_worker",
    "gus": "file_creator",
    "hal": "canceller",
}
JOURNALS = ("receipts", "results", "files", "cancels")
_RESULT_BYTES = 32
_STUCK_S = 120


class Load:
    def __init__(self, site, servers):
        self._folder = site.folder
        self.addresses = {name: ensure_key(name).address for name in _ROLES}
        self.creators = [name for name, role in _ROLES.items() if role == "creator"]
        self.live_workers = {self.addresses[name] for name, role in _ROLES.items() if role.endswith("worker")}
        self.far_worker = self.addresses["fay"]
        self.ordered = Counter()
        self._read_up_to = Counter()
        with piecework.connect(site.url, "operator", patience=PATIENCE_S) as operator:
            operator.send("create_queue", queue="races", arbiters=[operator.address], min_timeout_ms=1)
            for address in self.addresses.values():
                operator.mint(address, 10**6)
        folders = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
        env = site.env | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}
        env["FAR_URLS"] = ",".join(f"{server.url}={server.far_link.url}" for server in servers)
        self._processes = {}
        for name, role in _ROLES.items():
            for journal in JOURNALS:
                (site.folder / f"{name}.{journal}").touch()
            command = (sys.executable, "-m", "tests.faults.actors", role, name)
            self._processes[name] = site.spawn(*command, env=env, stdin=subprocess.PIPE, bufsize=0)

    def order(self, jobs):
        """Have the creators buy this many more. A small window keeps work under way until the last of them."""
        for turn, name in enumerate(self.creators):
            first, share = self.ordered.total(), (jobs + turn) // len(self.creators)
            self.ordered[name] += share
            self._processes[name].stdin.write(f"{first} {first + share} {min(1000, share // 8 + 1)}\n".encode())

    @property
    def finished(self):
        return sum((self._folder / f"{name}.results").stat().st_size for name in self.creators) // _RESULT_BYTES

    def await_finished(self, jobs):
        last, moved_at = self.finished, time.monotonic()
        while (finished := self.finished) < jobs:
            if finished > last:
                last, moved_at = finished, time.monotonic()
            assert time.monotonic() - moved_at < _STUCK_S, f"stuck at {finished} of {jobs} jobs"
            self.require_alive()
            time.sleep(0.005)

    def await_far_work(self):
        """Until one more file has come back, and one more running job has been cancelled."""
        journals = [self._folder / "gus.files", self._folder / "hal.cancels"]
        for journal, size in [(journal, journal.stat().st_size) for journal in journals]:
            until = time.monotonic() + _STUCK_S
            while journal.stat().st_size == size:
                assert time.monotonic() < until, f"{journal.name} is stuck"
                self.require_alive()
                time.sleep(0.02)

    def require_alive(self):
        for name, process in self._processes.items():
            assert process.poll() is None, f"the {_ROLES[name]} has exited:\n{process.output[-5000:]}"

    def new_lines(self, journal):
        lines = []
        for name in _ROLES:
            with (self._folder / f"{name}.{journal}").open("rb") as file:
                file.seek(self._read_up_to[name, journal])
                whole, newline, _ = file.read().rpartition(b"\n")
            self._read_up_to[name, journal] += len(whole + newline)
            lines += whole.decode().splitlines()
        return lines

    def close(self):
        for process in self._processes.values():
            process.destroy()
            process.stdin.close()
