"""Killing what a handler has started."""

import os
import signal
from collections import defaultdict
from contextlib import suppress
from pathlib import Path


def kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def kill_family(pid: int) -> None:
    """Kill a process, the group that it leads, and on Linux its descendants in other groups, as `timeout` makes."""
    children, family = defaultdict(list), [pid]
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            children[int(stat.read_bytes().rpartition(b")")[2].split()[1])].append(int(stat.parent.name))
    for member in family:
        family += children.pop(member, [])
        kill_group(member)
        with suppress(ProcessLookupError, PermissionError):
            os.kill(member, signal.SIGKILL)
