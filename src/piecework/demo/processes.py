"""The demo's home, server and workers, which are all gone afterwards."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Final

from piecework.protocol.errors import PieceworkError

_START_S: Final = 60.0


class Processes:
    """Commands that run in the background, by name, each with its output in a file."""

    def __init__(self, folder: Path, cleanup: ExitStack) -> None:
        self._folder = folder
        self._cleanup = cleanup
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, name: str, *arguments: str) -> None:
        """Run `piecework ARGUMENTS` in the background."""
        with (self._folder / f"{name}.log").open("wb") as log:
            command = [sys.executable, "-m", "piecework", *arguments]
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=self._folder)
        self._processes[name] = self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)

    def wait_for(self, name: str, pattern: str) -> str:
        """The first match in what the process has printed."""
        until = time.monotonic() + _START_S
        while not (found := re.search(pattern, output := (self._folder / f"{name}.log").read_text())):
            if self._processes[name].poll() is not None or time.monotonic() > until:
                raise PieceworkError(f"the demo's {name} did not start:\n{output}")
            time.sleep(0.05)
        return found[0]

    def is_alive(self, name: str) -> bool:
        return self._processes[name].poll() is None


@contextmanager
def temporary_home() -> Iterator[Processes]:
    """Replaces every PIECEWORK_ variable meanwhile, so that nothing can reach the user's own keys or market."""
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="piecework-demo-")))
        cleanup.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        own = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("PIECEWORK_")}
        cleanup.callback(os.environ.update, own)
        os.environ["PIECEWORK_HOME"] = str(folder)
        cleanup.callback(os.environ.pop, "PIECEWORK_HOME")
        yield Processes(folder, cleanup)
