"""The launcher: a fork of the user's program as it was at `run()`, from which every handler's process is forked.

The worker cannot fork them itself: by the time one has to be replaced, it has threads, connections and locks.
"""

import ctypes
import os
import select
import signal
import socket
import struct
import sys
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Final, NoReturn

from piecework.protocol.errors import PieceworkError
from piecework.worker.children import kill_family, kill_group
from piecework.worker.logs import log
from piecework.worker.plan import Code, Plan
from piecework.worker.processes import forking
from piecework.worker.processes.fresh import Recipe, find_recipe
from piecework.worker.processes.serving import serve
from piecework.worker.scratch import remove_abandoned
from piecework.worker.signals import leave_signals_to_the_worker

# The launcher reports two numbers about each process: its id, and later its return code.
NUMBER: Final = struct.Struct("i")
_FORK, _FRESH, _END = b"f", b"n", b"e"
_PR_SET_CHILD_SUBREAPER: Final = 36
_LOOK_S: Final = 0.5


class Launcher:
    """The worker's end."""

    def __init__(self, plan: Plan, needs: Sequence[str] = ()) -> None:
        """`needs` names what else the handlers need that only a new interpreter has."""
        recipe, code, worker = find_recipe(plan), plan.code(), os.getpid()
        self._socket, far_end = socket.socketpair()
        forking.prepare()
        self._pid = _fork()
        if not self._pid:
            try:
                self._socket.close()
                _LauncherProcess(far_end, code, recipe).run(worker)
            finally:
                os._exit(1)
        far_end.close()
        self._obstacles = " and ".join([*forking.obstacles(), *needs])
        # Whether processes start as new interpreters, and whether one has got as far as its handlers.
        self.is_fresh, self.has_fresh_worked = bool(self._obstacles), False
        if not self.is_fresh:
            return
        if recipe is None:
            self.fall_back_to_forks()
        else:
            log.info("A fork cannot use %s, so each handler's process %s.", self._obstacles, recipe.deed)

    def fall_back_to_forks(self) -> None:
        if self.is_fresh:
            self.is_fresh = False
            log.warning(
                "This program's top-level code cannot be run again, so plain handlers run in forks, which cannot "
                "use %s. If they need that, make it in a @worker.setup function.",
                self._obstacles,
            )

    def launch(self, link: int, buffer: int, reports: int) -> None:
        try:
            socket.send_fds(self._socket, [_FRESH if self.is_fresh else _FORK], [link, buffer, reports])
        except ConnectionError:
            raise PieceworkError("the process that starts handlers was killed. Start the worker again.") from None

    def close(self) -> None:
        """Kill whatever is left."""
        with suppress(OSError), self._socket:
            self._socket.send(_END)
        with suppress(ChildProcessError):
            os.waitpid(self._pid, 0)


def _fork() -> int:
    # Python warns of any fork beside threads. `forking.obstacles` looks for those that matter.
    with warnings.catch_warnings(action="ignore"):
        return os.fork()


class _LauncherProcess:
    def __init__(self, requests: socket.socket, code: Code, recipe: Recipe | None) -> None:
        self._requests, self._code, self._recipe = requests, code, recipe
        # By process id, the socket to report on.
        self._reports: dict[int, int] = {}
        # The terminal's Ctrl-C does not reach another session.
        os.setsid()
        leave_signals_to_the_worker()
        forking.let_go_of_the_parent()
        with Path(os.devnull).open() as nothing:
            os.dup2(nothing.fileno(), 0)
        if sys.platform == "linux":
            # Whatever a handler leaves running becomes this process's to reap. A container may have nobody else.
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._woken, self._wake = socket.socketpair()
        self._wake.setblocking(False)
        signal.set_wakeup_fd(self._wake.fileno(), warn_on_full_buffer=False)
        self._users_sigchld = signal.signal(signal.SIGCHLD, lambda *_: None)

    def run(self, worker: int) -> None:
        """Start and reap processes until the worker ends, however it does. Then kill them."""
        # Unlike `select`, it takes descriptors above 1023.
        poll = select.poll()
        poll.register(self._requests, select.POLLIN)
        poll.register(self._woken, select.POLLIN)
        try:
            while os.getppid() == worker:
                ready = dict(poll.poll(_LOOK_S * 1000))
                if self._woken.fileno() in ready:
                    self._woken.recv(4096)
                self._reap()
                if self._requests.fileno() in ready:
                    how, descriptors, _, _ = socket.recv_fds(self._requests, 1, 3)
                    if how == _END:
                        return
                    if not how:
                        break
                    self._start(how, *descriptors)
        finally:
            for pid in self._reports:
                kill_family(pid)
            for pid in self._reports:
                os.waitpid(pid, 0)
        # The worker was killed, and has left its jobs' folders. Its lock on them goes a moment after its socket.
        time.sleep(_LOOK_S)
        remove_abandoned()

    def _start(self, how: bytes, link: int, buffer: int, reports: int) -> None:
        if not (pid := _fork()):
            self._become_handler_process(how, link, buffer, reports)
        # Both sides make the group, so that it exists whichever runs first.
        with suppress(OSError):
            os.setpgid(pid, pid)
        os.close(link)
        os.close(buffer)
        self._reports[pid] = reports
        _report(reports, pid)

    def _become_handler_process(self, how: bytes, link: int, buffer: int, reports: int) -> NoReturn:
        try:
            os.setpgid(0, 0)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, self._users_sigchld or signal.SIG_DFL)
            for each in (self._requests, self._woken, self._wake):
                each.close()
            for descriptor in (reports, *self._reports.values()):
                os.close(descriptor)
            if how == _FRESH and self._recipe is not None:
                self._recipe.execute(link, buffer)
            forking.become_independent()
            serve(self._code, link, buffer)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(1)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if (reports := self._reports.pop(ended[0], None)) is not None:
                    kill_group(ended[0])
                    _report(reports, os.waitstatus_to_exitcode(ended[1]))
                    os.close(reports)


def _report(descriptor: int, number: int) -> None:
    with suppress(ConnectionError):
        os.write(descriptor, NUMBER.pack(number))
