"""Records that accounts make and delete: grants, published kinds and schedules."""

from typing import TypeVar

from piecework.protocol.records import KeyGrant, PublishedKind, Schedule

Record = TypeVar("Record", KeyGrant, PublishedKind, Schedule)


class Owned(dict[str, Record]):
    """Records by key, which can also be found by their owner. Change it only through `put`."""

    def __init__(self) -> None:
        super().__init__()
        self._by_owner: dict[str, dict[str, Record]] = {}

    def put(self, key: str, record: Record | None) -> None:
        """None deletes the record."""
        if (earlier := self.pop(key, None)) is not None:
            del self._by_owner[earlier.owner][key]
        if record is not None:
            self[key] = self._by_owner.setdefault(record.owner, {})[key] = record

    def of(self, owner: str) -> list[Record]:
        """In the order of their keys, which is the same after a restart."""
        return [record for _, record in sorted(self._by_owner.get(owner, {}).items())]

    def count(self, owner: str) -> int:
        return len(self._by_owner.get(owner, ()))
