"""The nodes and the database that faults are done to. A proxy stands in front of each."""

import struct
import sys
import time
import urllib.request
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path

from tests.faults.proxy import Proxy
from tests.support.postgres import Cluster
from tests.support.processes import eventually, free_port
from tests.support.relay import Relay

UPLINK_BYTES_PER_S = 1_000_000


class Server:
    """One node. It keeps its port and its wrong clock when it is started again."""

    def __init__(self, site, name, database, clock_offset_ms):
        self._site = site
        self._database = database
        self._port = free_port()
        self._clock = site.folder / f"{name}.clock"
        self._clock.touch()
        self.set_clock(clock_offset_ms)
        self.proxy = Proxy(self._port)
        self.url = f"http://127.0.0.1:{self.proxy.port}"
        self.far_link = Relay(self._port, round_trip_s=0.1, up_bytes_per_s=UPLINK_BYTES_PER_S)
        self.process = None

    def start(self):
        launcher = (sys.executable, Path(__file__).with_name("skewed.py"), self._clock)
        options = ("--db", self._database, "--port", self._port, "--advertise", self.url)
        self.process = self._site.spawn(*launcher, "serve", *options, "--files", self._site.folder / "files")

    def set_clock(self, offset_ms):
        self.clock_offset_ms = offset_ms
        with self._clock.open("r+b") as file:
            file.write(struct.pack("q", offset_ms))

    def answers(self, path):
        assert self.process.poll() is None, f"a node has exited:\n{self.process.output}"
        with suppress(OSError, HTTPException), urllib.request.urlopen(f"http://127.0.0.1:{self._port}{path}", None, 2):
            return True
        return False


class Deployment:
    """One node on SQLite, or three on PostgreSQL, whose clocks are up to an hour apart."""

    def __init__(self, site, database, random):
        self.cluster = self.standby = None
        # The nodes know two PostgreSQL hosts. The first of these leads to the primary, the other to any standby.
        self.routes = []
        location = site.folder / "market.db"
        if database == "postgres":
            self.cluster = Cluster()
            self.routes = [Proxy(self.cluster.port), Proxy(self.cluster.port)]
            hosts = ",".join(f"127.0.0.1:{route.port}" for route in self.routes)
            location = f"postgresql://piecework@{hosts}/postgres"
        names = "abc" if self.cluster else "a"
        self.servers = [Server(site, name, location, random.randint(-1_800_000, 1_800_000)) for name in names]
        self.urls = ",".join(server.url for server in self.servers)
        # The furthest ahead that any clock has been.
        self.latest_offset_ms = max(server.clock_offset_ms for server in self.servers)

    def start(self):
        for server in self.servers:
            server.start()
        self.await_health()

    def writer(self, *, besides=None):
        """Waits until there is one."""
        candidates = [server for server in self.servers if server is not besides]
        return eventually(lambda: next((server for server in candidates if server.answers("/readyz")), None))

    def seconds_until_served(self, *, besides=None):
        started = time.monotonic()
        self.writer(besides=besides)
        return time.monotonic() - started

    def await_health(self):
        eventually(lambda: all(server.answers("/healthz") for server in self.servers))
        self.writer()

    def close(self):
        fronts = [front for server in self.servers for front in (server.proxy, server.far_link)]
        for part in (*fronts, *self.routes, self.cluster, self.standby):
            if part is not None:
                part.close()
