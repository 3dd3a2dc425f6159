"""Making a forked copy of the user's program into a process of its own, and telling when that cannot be done.

A fork copies memory. It copies no thread and no GPU context, and it shares every open file and connection.
"""

import atexit
import ctypes
import fcntl
import gc
import logging
import os
import queue
import re
import socket
import stat
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Final, NoReturn

_PROC: Final = Path("/proc/self")
_GPU_DEVICES: Final = ("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/dxg", "/dev/accel")
# Threads that their libraries start again after a fork, or do without.
_HARMLESS_THREADS: Final = ("libuv-worker", "iou-", "jemalloc")
_OPENMP_PAUSE_SOFT: Final = 1
# The standard library's objects that a fork breaks, each with the test for one that is in use.
_UNFORKABLE: Final[dict[str, Callable[[Any], object]]] = {
    "concurrent.futures.process.ProcessPoolExecutor": lambda pool: not pool._shutdown_thread,
    "multiprocessing.pool.Pool": lambda pool: pool._state == "RUN",
    "logging.handlers.QueueListener": lambda listener: listener._thread,
    "subprocess.Popen": lambda process: process.returncode is None and not process.stdin.closed,
    # A closed one raises.
    "sqlite3.Connection": lambda connection: connection.total_changes >= 0,
}

_inherited_files: list[Any] = []


def prepare() -> None:
    """Call this before the fork."""
    # Or else each process would write what is in the buffers.
    _flush(_files())
    # GNU OpenMP, which torch and scikit-learn use, hangs after a fork unless its threads were ended first.
    with suppress(OSError):
        for library in set(re.findall(r"/.*/libgomp[^/\n]*", (_PROC / "maps").read_text())):
            with suppress(OSError, AttributeError):
                ctypes.CDLL(library).omp_pause_resource_all(_OPENMP_PAUSE_SOFT)


def obstacles() -> list[str]:
    """What this process has that a fork of it cannot use. Ask after a fork, which ends the threads of OpenBLAS."""
    if not _PROC.exists():
        return ["system libraries that may not survive a fork"]
    found = [f"the GPU {target}" for target in _open_files().values() if target.startswith(_GPU_DEVICES)]
    found += [f"a connection to {peer}" for peer in _connections().values() if peer]
    if _native_threads():
        # A thread that has just been joined is listed for a moment longer.
        time.sleep(0.05)
        found += [f"a library's threads ({name})" for name in _native_threads()[:1]]
    name_of = cache(_unforkable_class)
    for each in gc.get_objects():
        if name := name_of(type(each).__mro__):
            with suppress(Exception):
                found += [f"a {name}"] if _UNFORKABLE[name](each) else []
    return list(dict.fromkeys(found))


def _unforkable_class(classes: tuple[type, ...]) -> str | None:
    return next((name for each in classes if (name := f"{each.__module__}.{each.__name__}") in _UNFORKABLE), None)


def _native_threads() -> list[str]:
    """The names of the threads that Python did not start."""
    pythons, names = {str(thread.native_id) for thread in threading.enumerate()}, []
    for task in (_PROC / "task").iterdir():
        with suppress(OSError):
            names += [] if task.name in pythons else [(task / "comm").read_text().strip()]
    return [name for name in names if not name.startswith(_HARMLESS_THREADS)]


def _open_files() -> dict[int, str]:
    """What each descriptor refers to, apart from the standard streams."""
    targets = {}
    for path in _PROC.glob("fd/*"):
        with suppress(OSError):
            targets[int(path.name)] = str(path.readlink())
    return {descriptor: target for descriptor, target in targets.items() if descriptor > 2}


def _connections() -> dict[int, str | None]:
    """The peer of each connection. It is None where an event loop owns the socket, so no plain handler could use it."""
    files, watched, peers = _open_files(), set(), dict[int, str | None]()
    for descriptor in (each for each, target in files.items() if "eventpoll" in target):
        with suppress(OSError):
            watched |= set(re.findall(r"tfd: *(\d+)", (_PROC / f"fdinfo/{descriptor}").read_text()))
    for descriptor in (each for each, target in files.items() if target.startswith("socket:")):
        # The flag keeps Python from changing whether the socket blocks, as it would under `setdefaulttimeout`.
        with suppress(OSError), socket.socket(type=socket.SOCK_NONBLOCK, fileno=os.dup(descriptor)) as copy:
            if str(descriptor) in watched:
                peers[descriptor] = None
            elif copy.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) == socket.SOCK_STREAM and (
                at := copy.getpeername()
            ):
                peers[descriptor] = f"{at[0]}:{at[1]}" if isinstance(at, tuple) else repr(at)
    return peers


def let_go_of_the_parent() -> None:
    """Call this in the launcher. What the program has set up so far stays the worker's to use and to clean up."""
    # Two processes on one connection would read each other's replies, and a copy would keep a closed one open.
    with Path(os.devnull).open("r+b") as nothing:
        for descriptor in _connections():
            os.dup2(nothing.fileno(), descriptor, inheritable=False)
    atexit._clear()
    atexit.register(logging.shutdown)
    finalizers: Any = weakref.finalize
    finalizers._registry.clear()
    finalizers._registered_with_atexit = False
    for pool in _instances("concurrent.futures.thread", "ThreadPoolExecutor"):
        pool._threads, pool._idle_semaphore, pool._work_queue = set(), threading.Semaphore(0), queue.SimpleQueue()
    _inherited_files[:] = _files()
    # The collector now leaves the parent's objects alone, so their memory stays shared and their `__del__` never runs.
    gc.freeze()


def become_independent() -> None:
    """Call this in each handler's process, so that it does not get in the way of its siblings."""
    # Forks share a file's position, so one's seek would move another's read.
    for descriptor in _open_files():
        with suppress(OSError):
            is_read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if is_read_only and stat.S_ISREG(os.fstat(descriptor).st_mode):
                with (_PROC / f"fd/{descriptor}").open("rb", buffering=0) as own:
                    own.seek(os.lseek(descriptor, 0, os.SEEK_CUR))
                    os.dup2(own.fileno(), descriptor, inheritable=os.get_inheritable(descriptor))
    # Python's `random` does this by itself. Without it, every process would draw the same numbers.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        generator.seed()
    # What `multiprocessing` does in its own forks. A daemon process would not be allowed a pool.
    if util := sys.modules.get("multiprocessing.util"):
        util.process._children.clear()
        util.process.current_process()._config.pop("daemon", None)
        util._finalizer_registry.clear()
        util._run_after_forkers()
        atexit.register(util._exit_function)


def end_process() -> NoReturn:
    """Do what Python does at exit, without unwinding the stack: the `finally` blocks on it are the worker's."""
    try:
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        _flush([*_files(), *_inherited_files])
        # Such as a gzip file or a shelf, which is whole only once it is closed.
        for each in gc.get_objects():
            with suppress(Exception):
                if type(each).__module__ not in ("_io", "builtins", "_asyncio") and hasattr(type(each), "__del__"):
                    each.__del__()
        _flush([*_files(), *_inherited_files])
    finally:
        os._exit(0)


def _instances(module: str, *names: str) -> Iterator[Any]:
    classes = tuple(getattr(sys.modules[module], name) for name in names if module in sys.modules)
    # `isinstance` would wake lazy proxies, such as Django's settings.
    return (each for each in gc.get_objects() if issubclass(type(each), classes))


def _files() -> list[Any]:
    return [sys.stdout, sys.stderr, *_instances("io", "TextIOWrapper", "BufferedWriter", "BufferedRandom")]


def _flush(files: Iterable[Any]) -> None:
    for file in files:
        with suppress(Exception):
            file.flush()
