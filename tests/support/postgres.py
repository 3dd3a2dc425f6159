"""A throw-away PostgreSQL cluster, made from the binaries on this machine."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.processes import Process, eventually, free_port

# PostgreSQL refuses to run as root.
_USER = "nobody" if os.geteuid() == 0 else None


def find_binaries():
    """The folder with initdb and pg_ctl, or None."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    initdb = debian[-1] if debian else shutil.which("initdb")
    return Path(initdb).resolve().parent if initdb else None


def find_pooler():
    return shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Cluster:
    def __init__(self, *settings, copy_of=None):
        """`settings` are lines of postgresql.conf. With `copy_of`, it starts as that cluster's streaming standby."""
        self.folder = Path(tempfile.mkdtemp(prefix="piecework-postgres-"))
        if _USER:
            shutil.chown(self.folder, _USER)
        self.data = self.folder / "data"
        self.port = free_port()
        self.url = f"postgresql://piecework@127.0.0.1:{self.port}/postgres"
        self._markets = itertools.count(1)
        if copy_of is None:
            self.run("initdb", "-D", self.data, "-U", "piecework", "-A", "trust", "-E", "UTF8", "--no-locale", "-N")
        else:
            self.run("pg_basebackup", "-D", self.data, "-d", copy_of.url, "--write-recovery-conf", "-c", "fast", "-N")
        own = (f"port = {self.port}", "listen_addresses = '127.0.0.1'", "unix_socket_directories = ''")
        with (self.data / "postgresql.conf").open("a") as conf:
            conf.writelines(f"{line}\n" for line in (*own, *settings))
        self.start()

    def run(self, program, *arguments, check=True):
        command = [find_binaries() / program, *map(str, arguments)]
        done = subprocess.run(command, user=_USER, cwd=self.folder, capture_output=True, text=True)
        assert not check or done.returncode == 0, done.stdout + done.stderr

    def start(self):
        self.run("pg_ctl", "start", "-D", self.data, "-w", "-l", self.folder / "log")

    def stop(self, *, check=True):
        """Stop as in a crash."""
        self.run("pg_ctl", "stop", "-D", self.data, "-m", "immediate", check=check)

    def new_market(self):
        return f"{self.url}?market=m{next(self._markets)}"

    @contextmanager
    def pooler(self, *settings):
        """The URL of a PgBouncer in front of the cluster. `settings` are lines of its configuration."""
        port, name = free_port(), self.folder / f"pgbouncer-{next(self._markets)}"
        name.with_suffix(".users").write_text('"piecework" ""\n')
        own = ("listen_addr = 127.0.0.1", f"listen_port = {port}", "unix_socket_dir =", "auth_type = trust")
        lines = ("[databases]", f"* = host=127.0.0.1 port={self.port}", "[pgbouncer]", f"auth_file = {name}.users")
        name.write_text("\n".join((*lines, *own, *settings, "")))
        process = Process([find_pooler(), name], name.with_suffix(".log"), user=_USER)
        try:
            eventually(lambda: process.poll() is not None or _listens(port))
            assert process.poll() is None, process.output
            yield self.url.replace(str(self.port), str(port))
        finally:
            process.destroy()

    def close(self):
        self.stop(check=False)
        shutil.rmtree(self.folder)
