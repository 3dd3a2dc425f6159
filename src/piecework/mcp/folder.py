"""The one folder that an agent may send files from and save files to."""

import os
from pathlib import Path
from typing import Any, Final

from piecework.local.home import home
from piecework.mcp.tool import Declined
from piecework.protocol.errors import UsageError
from piecework.protocol.files import File

_FILE: Final = "$file"


class Folder:
    def __init__(self, path: Path, key: str | None = None) -> None:
        """`key` is the name or the file of the server's key."""
        self._root = path.expanduser().resolve()
        if not self._root.is_dir():
            raise UsageError(f"{path} is not a folder. Make it first.")
        key_file = Path(key or os.environ.get("PIECEWORK_KEY") or "").expanduser()
        secrets = [home().resolve(), *[key_file.resolve()] * key_file.is_file()]
        if any(secret.is_relative_to(self._root) or self._root.is_relative_to(secret) for secret in secrets):
            raise UsageError(f"through {path} the agent could send your keys to anyone. Name a folder of its own.")

    def with_files(self, value: Any) -> Any:
        """`value` with a `File` in the place of each {"$file": PATH}."""
        if isinstance(value, list):
            return [self.with_files(item) for item in value]
        if not isinstance(value, dict):
            return value
        if value.keys() == {_FILE}:
            return self._file(value[_FILE])
        return {name: self.with_files(item) for name, item in value.items()}

    def _file(self, path: object) -> File:
        try:
            found = (self._root / str(path)).resolve()
            is_shared = not any(part.startswith(".") for part in found.relative_to(self._root).parts)
            if is_shared and found.is_file():
                return File(found)
        except (OSError, ValueError, RuntimeError):
            pass
        # One message for every cause, so that it tells nothing of what is outside the folder.
        raise Declined(f"A {_FILE} has to be a file inside {self._root}, and not hidden. Put it there first.")

    def new_path(self, name: str) -> Path | None:
        """Where to save `name`, or None if something has that name already."""
        path = self._root / name
        return None if path.is_symlink() or path.exists() else path
