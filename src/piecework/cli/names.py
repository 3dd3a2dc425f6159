"""Addresses, shown with the names of the keys in this home."""

from contextlib import suppress

from piecework.local.home import KeyFileError, key_names, load_key
from piecework.protocol.keys import short


class Names:
    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        for name in key_names():
            # A damaged key is reported when it is used, and is no reason to show nothing.
            with suppress(KeyFileError):
                self._names.setdefault(load_key(name).address, name)

    def brief(self, address: str | None) -> str | None:
        return address and (self._names.get(address) or short(address))

    def full(self, address: str | None) -> str | None:
        return f"{address} ({self._names[address]})" if address in self._names else address
