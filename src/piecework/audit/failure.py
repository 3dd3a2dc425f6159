"""What an audit raises."""

from piecework.protocol.errors import PieceworkError


class AuditFailure(PieceworkError):
    """The first thing found wrong, and the entry at which it is."""

    def __init__(self, position: int, reason: str) -> None:
        super().__init__(f"the audit failed at entry {position}: {reason}")
        self.position = position
        self.reason = reason
