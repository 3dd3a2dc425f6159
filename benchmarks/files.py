"""How fast a large file goes to a worker and back, and in how much memory: python -m benchmarks.files

`piecework post --file` sends random bytes, a worker returns a changed copy, and the command saves that. The four
transfers are compared with a download from Python's `http.server` over the same link. A second run kills each party.
"""

import argparse
import filecmp
import os
import shutil
import sys
import time
import urllib.request
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

from benchmarks.harness import memory_bytes, stage
from piecework.protocol.queries import ListWorkers
from tests.support.processes import eventually, free_port
from tests.support.relay import Relay

MB = 10**6
WORKER = """
import shutil
import piecework

worker = piecework.Worker()

@worker.handler("stamp")
def stamp(source: piecework.File):
    with shutil.copyfile(source, piecework.current_job().folder / "out").open("r+b") as copy:
        copy.write(b"stamped")
    return piecework.File(copy.name)

worker.run()
"""
TRANSFERS = ("creator up", "worker down", "worker up", "creator down")
# In each transfer, its client is killed after a third and the server after two thirds.
KILLS = [
    (transfer, share, party)
    for transfer in TRANSFERS
    for share, party in ((1 / 3, transfer.split()[0]), (2 / 3, "server"))
]


class Trip:
    """One job, with the creator and the worker each behind a relay, whose counts show how far it has come."""

    def __init__(self, site, source, link, stack):
        self._site, self._source = site, source
        site.open_market(None)
        self._relays = {party: stack.enter_context(Relay(site.server.port, **link)) for party in ("creator", "worker")}
        self._processes = {"server": site.server}
        self.peak_bytes = Counter()
        self._start("worker")
        self._processes["worker"].wait_for("Working on")

    def _start(self, party):
        site = self._site
        if party == "server":
            self._processes[party] = site.serve("--db", site.folder / "market.db", port=site.server.port)
            return
        env = site.env | {"PIECEWORK_URL": self._relays[party].url}
        if party == "worker":
            self._processes[party] = site.spawn(sys.executable, "-c", WORKER, env=env)
        else:
            terms = ("--reward", 1, "--timeout", "1h", "--idempotency-key", "once")
            self._processes[party] = site.start(
                "post", "stamp", "--file", self._source, *terms, "--wait", "-o", "result", env=env
            )

    def moved(self, transfer):
        party, direction = transfer.split()
        return getattr(self._relays[party], direction).bytes

    def run(self, kills):
        """The seconds of each transfer, up to the start of the next, with all hashing, copying and restarts."""
        size, kills, starts = self._source.stat().st_size, list(kills), [time.monotonic()]
        self._start("creator")
        while self._processes["creator"].poll() is None:
            for party, process in self._processes.items():
                self.peak_bytes[party] = max(self.peak_bytes[party], _peak_bytes(process.pid))
            if len(starts) < len(TRANSFERS) and self.moved(TRANSFERS[len(starts)]) > MB:
                starts.append(time.monotonic())
            if kills and self.moved(kills[0][0]) > kills[0][1] * size:
                party = kills.pop(0)[2]
                self._processes[party].destroy()
                self._start(party)
            time.sleep(0.02)
        ends = [*starts[1:], time.monotonic()]
        assert self._processes["creator"].returncode == 0, self._processes["creator"].output
        assert not kills, "the file is too small for every kill to land"
        self._check()
        return [end - start for start, end in zip(starts, ends, strict=True)]

    def _check(self):
        with (result := self._site.folder / "result").open("r+b") as file, self._source.open("rb") as source:
            assert file.read(7) == b"stamped"
            file.seek(0)
            file.write(source.read(7))
        assert filecmp.cmp(result, self._source, shallow=False)
        with self._site.connect() as market:
            assert not market.read(ListWorkers()).workers[0].slashed


def _peak_bytes(pid):
    """Of the largest among a process and its descendants."""
    with suppress(OSError, StopIteration):
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return max([memory_bytes(SimpleNamespace(pid=pid), "VmHWM"), *map(_peak_bytes, children)])
    return 0


def plain_copy_s(site, source, link):
    port, copy = free_port(), site.folder / "copy"
    server = site.spawn(sys.executable, "-u", "-m", "http.server", "--bind", "127.0.0.1", port)
    eventually(lambda: "Serving" in server.output)
    with Relay(port, **link) as relay:
        started = time.monotonic()
        with urllib.request.urlopen(f"{relay.url}/{source.name}") as reply, copy.open("wb") as file:
            shutil.copyfileobj(reply, file, MB)
        seconds = time.monotonic() - started
    copy.unlink()
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mb", type=int, default=2000, help="the file's size. The disk needs nine times as much")
    parser.add_argument("--mb-per-s", type=float, default=125, help="the link's rate each way, or 0 for no limit")
    parser.add_argument("--round-trip-ms", type=float, default=20)
    options = parser.parse_args()
    rate = options.mb_per_s * MB or None
    link = {"round_trip_s": options.round_trip_ms / 1000, "up_bytes_per_s": rate, "down_bytes_per_s": rate}
    with stage() as origin:
        with (source := origin.folder / "source").open("wb") as file:
            file.writelines(os.urandom(MB) for _ in range(options.mb))
            os.fsync(file.fileno())
        plain_s = plain_copy_s(origin, source, link)
        print(f"A plain HTTP copy: {options.mb / plain_s:.0f} MB/s", flush=True)
        for name, kills in (("Undisturbed", []), (f"With {len(KILLS)} kills", KILLS)):
            with stage() as site, ExitStack() as stack:
                seconds = (trip := Trip(site, source, link, stack)).run(kills)
            print(f"{name}: {sum(seconds):.1f} s, {len(seconds) * plain_s / sum(seconds):.0%} of that rate")
            for transfer, each_s in zip(TRANSFERS, seconds, strict=True):
                print(f"  {transfer:13}{options.mb / each_s:5.0f} MB/s, {trip.moved(transfer) / MB:,.0f} MB moved")
            peaks = ", ".join(f"{party} {peak / MB:.0f} MB" for party, peak in trip.peak_bytes.items())
            print(f"  peak memory: {peaks}", flush=True)


if __name__ == "__main__":
    main()
