"""Finding the worker that `piecework worker MODULE:OBJECT` names."""

import sys
from importlib import import_module
from pathlib import Path

from piecework.protocol.errors import PieceworkError
from piecework.worker.context import ThisProcess
from piecework.worker.worker import Worker


class NoSuchWorker(PieceworkError):
    pass


def load_worker(module_name: str, name: str) -> Worker:
    """A `worker.run()` at the module's top level does nothing here, so that options can be applied first."""
    sys.path.insert(0, str(Path.cwd()))
    ThisProcess.is_loading = True
    try:
        module = import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise NoSuchWorker(f"there is no module {module_name!r} in this folder or among the installed ones.") from None
    finally:
        ThisProcess.is_loading = False
    if not isinstance(found := getattr(module, name, None), Worker):
        raise NoSuchWorker(f"{module_name} has no piecework.Worker named {name!r}.")
    found.plan.is_in_script = True
    return found
