"""A queue of a test's own on a shared server, with a creator and real worker processes."""

import itertools
import sys
import textwrap
from pathlib import Path
from urllib.parse import urlsplit

from piecework.protocol.keys import Key
from piecework.protocol.queries import CountTakers, ListJobs, ListPresence, ListQueues, ListWorkers
from tests.support.processes import Site, eventually
from tests.support.relay import Relay

_numbers = itertools.count(1)

# Handlers tell the test where they are, and wait for it, through files in their folder.
_PRELUDE = """
import asyncio, os, pathlib, signal, sys, time
import piecework

def mark(name):
    with open(name, "a") as file:
        file.write(f"{os.getpid()}\\n")

def hold(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


class WorkerHarness:
    def __init__(self, host, folder):
        """`host` is the site that serves the market."""
        self.site = Site(folder)
        self.site.url = host.url
        self._clients = [host.connect("operator")]
        self.operator = self._clients[0]
        self._addresses = {}
        self.creator = self.client("creator")
        self.new_queue()

    def new_queue(self, **terms):
        self.queue = f"queue{next(_numbers)}"
        terms = {"min_timeout_ms": 100, "retry_backoff_ms": 0} | terms
        self.operator.send("create_queue", queue=self.queue, arbiters=[self.operator.address], **terms)

    def address(self, name="default"):
        if name not in self._addresses:
            self.operator.mint(self.new_key(name), 10_000)
        return self._addresses[name]

    def new_key(self, name):
        """The address of a key that has no account, as one has to be before it is granted."""
        key = Key.generate()
        self.site.key(name).parent.mkdir(parents=True, exist_ok=True)
        self.site.key(name).write_text(str(list(key.seed + key.public)))
        self._addresses[name] = key.address
        return key.address

    def client(self, name="default"):
        self.address(name)
        self._clients.append(self.site.connect(name))
        return self._clients[-1]

    def write(self, handlers, key="default", name="handlers", **options):
        """A script with no `__main__` guard, as in the docs."""
        self.address(key)
        options |= {"queue": self.queue, "key": key}
        script = f"{_PRELUDE}\nworker = piecework.Worker(**{options!r})\n{textwrap.dedent(handlers)}\nworker.run()\n"
        (self.site.folder / f"{name}.py").write_text(script)
        return f"{name}.py"

    def script(self, handlers, *, wait=True, **options):
        name = f"handlers{next(_numbers)}"
        return self._started(self.site.spawn(sys.executable, self.write(handlers, name=name, **options)), wait)

    def command(self, *arguments, wait=True):
        self.address()
        return self._started(self.site.start("worker", "--queue", self.queue, *arguments), wait)

    @staticmethod
    def _started(process, wait):
        if wait:
            process.wait_for("Working on")
        return process

    def post(self, kind, payload=None, **options):
        return self.creator.post(kind, payload, **({"reward": "0.01", "queue": self.queue} | options))

    def map(self, kind, items, **options):
        return list(self.creator.map(kind, items, **({"reward": "0.0001", "queue": self.queue} | options)))

    def auction(self, kind, payload=None, **options):
        return self.creator.auction(kind, payload, **({"price": "1", "queue": self.queue, "bidding": 600} | options))

    def record(self, name="default"):
        return self.operator.read(ListWorkers(self.queue, self.address(name))).workers[0]

    def totals(self):
        return self.operator.read(ListQueues(self.queue)).queues[0]

    def job_record(self, job):
        return self.operator.read(ListJobs(ids=(job.id,))).jobs[0]

    def job_records(self):
        return self.operator.read(ListJobs(queue=self.queue)).jobs

    def takers(self, kind):
        return self.creator.read(CountTakers(self.queue, kind, 10**9)).waiting

    def seen(self, name="default"):
        return self.operator.read(ListPresence(self.queue, self.address(name))).workers

    def wait_until_heard(self, name="default", *, running):
        """Until the market knows that so many jobs have started. One that it thinks unstarted costs no slash."""
        eventually(lambda: sum(each.running for each in self.seen(name)) == running)

    def relay(self, **link):
        """A poor link to the market, whose `url` a worker can be given."""
        self._clients.append(Relay(urlsplit(self.site.url).port, **link))
        return self._clients[-1]

    def marks(self, name):
        """The process ids that have called `mark(name)`."""
        path = self.site.folder / name
        return [int(pid) for pid in path.read_text().split()] if path.exists() else []

    def wait_for_marks(self, name, count=1):
        eventually(lambda: len(self.marks(name)) >= count)
        return self.marks(name)

    def release(self, name):
        (self.site.folder / name).touch()

    def close(self):
        self.site.close()
        for client in self._clients:
            client.close()
