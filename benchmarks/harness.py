"""Processes and databases for one measurement."""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg

from piecework.local.home import load_key
from piecework.protocol.keys import Key
from piecework.protocol.queries import CountTakers, ListWorkers
from tests.support.processes import Site, eventually

ROOT = Path(__file__).parent.parent
# With this reward, the default stake lets a worker hold as many claims as it likes.
REWARD = "0.0001"

_databases = itertools.count(1)


class Stage(Site):
    def _command(self, module, role, arguments):
        return [sys.executable, "-m", f"benchmarks.{module}", role, json.dumps(arguments)]

    def begin(self, module, role, **arguments):
        return self.spawn(*self._command(module, role, arguments), cwd=ROOT)

    def perform(self, module, role, **arguments):
        """Run a role to its end, and return what it reports."""
        done = subprocess.run(self._command(module, role, arguments), env=self.env, cwd=ROOT, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return json.loads(done.stdout or "{}")

    def open_market(self, database):
        self.server = self.serve("--db", database or self.folder / "market.db")
        with self.connect("operator") as operator:
            operator.mint(load_key(self.key()).address, 100_000)

    def hire(self, role, count=1, **arguments):
        """Start workers, each with a key of its own, and wait until they are idle."""
        self.workers = []
        with self.connect("operator") as operator:
            for _ in range(count):
                key = Key.generate()
                path = self.key(key.address)
                path.write_text(json.dumps(list(key.seed + key.public)))
                operator.mint(key.address, 20)
                self.workers.append(self.begin("ours.worker", role, key=str(path), **arguments))
            takers = CountTakers("default", "clock" if role == "clock" else "noop", 1000)
            eventually(lambda: operator.read(takers).waiting >= count)

    def most_claims_allowed(self):
        with self.connect() as market:
            return max(worker.max_active for worker in market.read(ListWorkers(limit=1000)).workers)


@contextmanager
def stage():
    with tempfile.TemporaryDirectory(prefix="piecework-bench-") as folder:
        site = Stage(Path(folder))
        try:
            yield site
        finally:
            site.close()


@contextmanager
def fresh_database(cluster):
    """Its URL, or None without a cluster. The last run's writes are flushed first, so that this one pays for none."""
    if cluster is None:
        os.sync()
        yield None
        return
    name = f"run{next(_databases)}"
    with psycopg.connect(cluster.url, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
        admin.execute("CHECKPOINT")
        yield f"{cluster.url.rpartition('/')[0]}/{name}"
        admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


@contextmanager
def market(cluster):
    with fresh_database(cluster) as database, stage() as site:
        site.database = database or str(site.folder / "market.db")
        site.open_market(database)
        yield site


def cpu_s(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def memory_bytes(process, field="VmRSS"):
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def stored_bytes(database):
    if not database.startswith("postgresql://"):
        return Path(database).stat().st_size
    with psycopg.connect(database, autocommit=True) as connection:
        connection.execute("VACUUM")
        return connection.execute("SELECT pg_database_size(current_database())").fetchone()[0]
