"""Real processes for tests: servers, workers and commands, each in a home of its own."""

import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress

import piecework

PIECEWORK = [sys.executable, "-m", "piecework"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def eventually(condition, timeout=60):
    """The first true value of `condition`."""
    until = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < until, f"still false after {timeout} s: {condition}"
        time.sleep(0.05)
    return value


class Process(subprocess.Popen):
    """A background process in its own group, with its output in a file."""

    def __init__(self, command, log, **options):
        self.log = log
        with log.open("ab") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            super().__init__(command, start_new_session=True, **(streams | options))

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def wait_for(self, text):
        eventually(lambda: self.poll() is not None or text in self.output)
        assert text in self.output, self.output

    def destroy(self):
        """SIGKILL it and its children."""
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.wait()


class Site:
    """A PIECEWORK_HOME, and the processes that are started from it."""

    def __init__(self, folder):
        self.folder = folder
        self.home = folder / "home"
        self.url = None
        self.processes = []
        folder.mkdir(parents=True, exist_ok=True)

    @property
    def env(self):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PIECEWORK_")}
        return inherited | {"PIECEWORK_HOME": str(self.home)} | ({"PIECEWORK_URL": self.url} if self.url else {})

    def spawn(self, *command, **options):
        log = self.folder / f"process-{len(self.processes)}.log"
        options = {"env": self.env, "cwd": self.folder} | options
        self.processes.append(Process([str(word) for word in command], log, **options))
        return self.processes[-1]

    def start(self, *arguments, **options):
        """`piecework ARGUMENTS`, in the background."""
        return self.spawn(*PIECEWORK, *arguments, **options)

    def run(self, *arguments, expect=0, **options):
        """`piecework ARGUMENTS`, to its end."""
        options = {"env": self.env, "cwd": self.folder, "text": True, "timeout": 120} | options
        done = subprocess.run([*PIECEWORK, *map(str, arguments)], capture_output=True, **options)
        assert expect is None or done.returncode == expect, (done.returncode, done.stdout, done.stderr)
        return done

    def serve(self, *arguments, port=None, **options):
        """A server, once it answers. The first becomes the site's `url`; to restart one, pass its `port`."""
        port = port or free_port()
        server = self.start("serve", "--port", port, *arguments, **options)
        server.port, server.url = port, f"http://127.0.0.1:{port}"
        eventually(lambda: server.poll() is not None or _answers(server.url))
        assert server.poll() is None, server.output
        self.url = self.url or server.url
        return server

    def key(self, name="default"):
        return self.home / "keys" / f"{name}.json"

    def connect(self, name="default", **options):
        return piecework.connect(self.url, self.key(name), **options)

    def close(self):
        for process in self.processes:
            process.destroy()


def _answers(url):
    with suppress(OSError), urllib.request.urlopen(f"{url}/healthz", timeout=5):
        return True
    return False


def serving(folder):
    """The body of a fixture for a server that many tests share."""
    site = Site(folder)
    site.serve()
    yield site
    site.close()
