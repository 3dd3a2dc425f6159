"""PIECEWORK_HOME: the folder of a user's keys and default database."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Final

import msgspec
import platformdirs

from piecework.local.atomic import write_file
from piecework.protocol.errors import PieceworkError, Refused
from piecework.protocol.keys import Key, public_key

KeySource = Key | str | os.PathLike[str]

# The folder in the home that holds the temporary files of clients and workers.
SCRATCH: Final = "scratch"

_KEY_NAME = re.compile(r"\w[\w-]{0,63}")
_KeyFile = Annotated[list[Annotated[int, msgspec.Meta(ge=0, le=255)]], msgspec.Meta(min_length=64, max_length=64)]


class KeyFileError(PieceworkError):
    """A key is missing, unreadable or in the way."""


def home() -> Path:
    return Path(os.environ.get("PIECEWORK_HOME") or platformdirs.user_data_dir("piecework")).expanduser()


def private_folder(*parts: str) -> Path:
    """A folder in the home, made if need be, that other users cannot enter."""
    folder = home()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for part in parts:
        folder /= part
        folder.mkdir(mode=0o700, exist_ok=True)
    return folder


def key_path(name: str) -> Path:
    return home() / "keys" / f"{name}.json"


def key_names() -> list[str]:
    return sorted(path.stem for path in (home() / "keys").glob("*.json"))


def load_key(source: KeySource | None = None) -> Key:
    """The key with this name or in this file; by default PIECEWORK_KEY, then the key named `default`."""
    if isinstance(source, Key):
        return source
    source = source or os.environ.get("PIECEWORK_KEY") or "default"
    named = isinstance(source, str) and _KEY_NAME.fullmatch(source)
    path = key_path(str(source)) if named else Path(source).expanduser()
    try:
        pair = bytes(msgspec.json.decode(path.read_bytes(), type=_KeyFile))
    except FileNotFoundError:
        way_out = f"Make it with: piecework keygen {source}" if named else "Give a key's name or an existing file."
        raise KeyFileError(f"there is no key at {path}. {way_out}") from None
    except OSError as error:
        raise KeyFileError(f"cannot read the key {path}: {error.strerror}.") from None
    except msgspec.DecodeError:
        raise KeyFileError(f"{path} is not a key file, which is a JSON array of 64 bytes.") from None
    key = Key(pair[:32])
    if key.public != pair[32:]:
        raise KeyFileError(f"{path} is damaged: its two halves do not match. Restore it from a backup.")
    return key


def address_of(who: str) -> str:
    """`who` itself if it is an address, or else the address of the local key with that name."""
    with suppress(Refused):
        public_key(who)
        return who
    if who not in key_names():
        raise Refused("invalid", f"{who!r} is neither an address nor the name of a key here. See: piecework keys")
    return load_key(who).address


def addresses_of(whom: Iterable[str], option: str) -> tuple[str, ...]:
    if isinstance(whom, str):
        raise TypeError(f"{option} takes a list. Write: {option}=[{whom!r}]")
    return tuple(dict.fromkeys(map(address_of, whom)))


def create_key(name: str) -> Key:
    """Make a key in Solana's `id.json` format. An existing file is never overwritten."""
    if not _KEY_NAME.fullmatch(name):
        raise KeyFileError(f"{name!r} cannot name a key. Use up to 64 letters, digits, - and _.")
    key, folder = Key.generate(), private_folder("keys")
    try:
        write_file(folder / key_path(name).name, msgspec.json.encode(list(key.seed + key.public)), overwrite=False)
    except FileExistsError:
        raise KeyFileError(f"the key {name!r} exists already, at {key_path(name)}. Choose another name.") from None
    return key


def ensure_key(name: str) -> Key:
    if not key_path(name).exists():
        # Another process may make it first.
        with suppress(KeyFileError):
            create_key(name)
    return load_key(name)
