"""The vault's time, which counts both seconds and slots."""

from typing import Final, Self

from msgspec import Struct

# As in vault/state.h. A running cluster makes more, so slots hold a deadline back only after a halt.
SLOTS_PER_S: Final = 2


class Moment(Struct, frozen=True):
    """A point in a chain's life. After a halt its clock leaps and its slots do not, so a deadline needs both."""

    s: int
    slot: int

    @classmethod
    def at(cls, s: int, slot: int | None) -> Self:
        """The first vault program counts no slots. Its moments get ones that keep step with the seconds."""
        return cls(s, s * SLOTS_PER_S if slot is None else slot)

    def plus(self, seconds: int) -> "Moment":
        return Moment(self.s + seconds, self.slot + seconds * SLOTS_PER_S)

    def since(self, earlier: "Moment") -> float:
        """The seconds that have passed by both counts."""
        return min(self.s - earlier.s, self.slots_since(earlier))

    def slots_since(self, earlier: "Moment") -> float:
        """The seconds that have passed by the count of slots alone."""
        return (self.slot - earlier.slot) / SLOTS_PER_S

    def has_reached(self, deadline: "Moment") -> bool:
        return self.since(deadline) >= 0
