"""Ending what a handler has started."""

import os
import signal
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NoReturn


def end_forked_child(error: BaseException | None = None) -> NoReturn:
    """For a handler's child that has returned or raised. If it went on, it would answer its parent's next jobs."""
    code = error.code if isinstance(error, SystemExit) else error and 1
    os._exit(code if isinstance(code, int) else code is not None)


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
