"""Getting the handlers into a new interpreter, for a program that a fork cannot copy.

The interpreter runs the user's script again as far as the worker's `run()`. Where the program is not the user's own,
as under a web server, or cannot be repeated, it imports the handlers' modules instead.
"""

import atexit
import os
import pickle
import sys
import threading
from contextlib import suppress
from typing import Final, NamedTuple, NoReturn

from piecework.local import rerun
from piecework.worker.plan import Code, Plan
from piecework.worker.processes.serving import serve

# The process id, the worker's number and the two descriptors. It is not for the programs that the script starts.
_ORDERS: Final = "PIECEWORK_RERUN_ORDERS"
# Linux takes no longer argument or variable than 128 KiB.
_MOST_BYTES: Final = 120_000


class Recipe(NamedTuple):
    deed: str
    arguments: list[str]
    folder: str
    worker: int
    receipts: bytes

    def execute(self, link: int, buffer: int) -> NoReturn:
        os.set_inheritable(link, True)
        os.set_inheritable(buffer, True)
        os.chdir(self.folder)
        orders = {rerun.VARIABLE: rerun.EVERYTHING, _ORDERS: f"{os.getpid()} {self.worker} {link} {buffer}"}
        orders[rerun.receipts_variable()] = self.receipts.decode()
        os.execve(sys.executable, [sys.executable, *self.arguments], os.environ | orders)


def find_recipe(plan: Plan) -> Recipe | None:
    receipts = rerun.recorded()
    is_in_script = plan.is_in_script or any(
        getattr(each.function, "__module__", "") == "__main__" for each in plan.handlers.values()
    )
    if is_in_script and _is_script() and receipts is not None and len(receipts) < _MOST_BYTES:
        # The script may have changed its folder since. Its own path was made absolute before it could.
        path = getattr(sys.modules["__main__"], "__file__", "")
        folder = path.removesuffix(sys.argv[0]) if path.endswith(f"/{sys.argv[0]}") else "."
        return Recipe("runs the script again, up to run()", sys.orig_argv[1:], folder, plan.number, receipts)
    # Functions are pickled as their names, which fails for one that an import would not make.
    with suppress(Exception):
        code = pickle.dumps(plan.code())
        if b"__main__" not in code and 2 * len(code) < _MOST_BYTES:
            program = f"import sys; sys.path[:] = {sys.path!r}; sys.argv[:] = {sys.argv!r}; "
            program += f"from {__name__} import serve_imported; serve_imported({code.hex()!r})"
            return Recipe("imports the handlers' modules again", ["-c", program], ".", -1, b"")
    return None


def _is_script() -> bool:
    """Whether the same command would lead to the same call. It would not in a notebook, or on another thread."""
    processes = sys.modules.get("multiprocessing")
    return (
        (sys.argv[0] == "-c" or getattr(sys.modules["__main__"], "__file__", "<stdin>") != "<stdin>")
        and not hasattr(sys, "ps1")
        and threading.current_thread() is threading.main_thread()
        and not (processes and processes.parent_process())
    )


def serve_imported(code: str) -> None:
    serve_if_ordered(-1, pickle.loads(bytes.fromhex(code)))


def serve_if_ordered(worker: int, code: Code) -> None:
    """Returns only if this process was not started for that worker's handlers."""
    orders = [int(word) for word in os.environ.get(_ORDERS, "").split()]
    if orders[:2] != [os.getpid(), worker]:
        return
    os.environ.pop(rerun.receipts_variable(), None)
    # A thread that the top-level code started could go on to post, and there is no telling its posts from a handler's.
    if all(each is threading.main_thread() or each.name.startswith("piecework") for each in threading.enumerate()):
        rerun.set_repeating(is_on=False)
        # Exit hooks run newest first, so this comes after those of the setups and before those of the top-level code.
        atexit.register(rerun.set_repeating, is_on=True)
    serve(code, *orders[2:])
