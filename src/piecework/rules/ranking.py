"""Items in the order of keys that change, which a claim reads from the best on without using them up."""

from collections.abc import Callable
from heapq import heapify, heappop, heappush, heapreplace
from typing import Any, Generic, TypeVar


class Ranked:
    __slots__ = ()

    def __lt__(self, other: "Ranked") -> bool:
        # Heaps compare items only when their keys are equal, and then either may come first.
        return False


Item = TypeVar("Item", bound=Ranked)


class Ranking(Ranked, Generic[Item]):
    """A heap that has each of `items` under a key that is at most its present one, and maybe more than once.

    So a key may grow at any time, and one that shrinks has to be noted. The heap is made when it is first read.
    """

    __slots__ = ("heap", "items")

    def __init__(self) -> None:
        self.items: set[Item] = set()
        self.heap: list[tuple[Any, Item]] | None = None

    def note(self, key: Any, item: Item) -> None:
        self.items.add(item)
        if self.heap is not None:
            heappush(self.heap, (key, item))
            if len(self.heap) > 2 * len(self.items):
                self.heap = None

    def tidied(self, key_of: Callable[[Item], Any]) -> list[tuple[Any, Item]]:
        """The heap, with an exact key at its top. There has to be an item."""
        heap = self.heap
        if heap is None or len(heap) > 2 * len(self.items):
            self.heap = heap = [(key_of(item), item) for item in self.items]
            heapify(heap)
            return heap
        while True:
            key, item = heap[0]
            if item not in self.items:
                heappop(heap)
            elif (present := key_of(item)) > key:
                heapreplace(heap, (present, item))
            else:
                return heap


# A key, an item, and the heap and the position that it was found at.
Front = list[tuple[Any, Item, list[tuple[Any, Item]], int]]


def front_of(rankings: list[Ranking[Item]], key_of: Callable[[Item], Any]) -> Front[Item]:
    """The start of a walk through several rankings at once. The walk's next key is always `front[0][0]`."""
    front: Front[Item] = []
    for ranking in rankings:
        heap = ranking.tidied(key_of)
        heappush(front, (*heap[0], heap, 0))
    return front


def step(front: Front[Item]) -> Item:
    """The walk's next item, which may have come before or have left its ranking."""
    _, item, heap, at = heappop(front)
    for child in range(2 * at + 1, min(2 * at + 3, len(heap))):
        heappush(front, (*heap[child], heap, child))
    return item
