"""The errors that callers catch."""

from typing import Literal

Code = Literal[
    # An instruction broke a rule.
    "invalid",
    "not_found",
    "not_allowed",
    "already_exists",
    "wrong_state",
    "too_early",
    "too_late",
    "paused",
    "insufficient_funds",
    "overflow",
    "not_registered",
    "stake_too_low",
    "stake_in_use",
    "at_capacity",
    "conflict_of_interest",
    "stale_attempt",
    "already_voted",
    "key_conflict",
    "part_of_task",
    "bid_too_high",
    "too_few_bids",
    "already_delivered",
    # A whole request was turned away.
    "bad_signature",
    "wrong_market",
    "expired",
    "unauthenticated",
    "too_large",
    "busy",
    "unavailable",
]


class PieceworkError(Exception):
    """The base of every error that Piecework raises."""


class UsageError(PieceworkError):
    """A command's options are wrong. Its exit code is 2."""


class Refused(PieceworkError):
    """The market said no, and nothing changed. `code` is stable; the message is for people."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


def no_such_queue(name: str) -> Refused:
    return Refused("not_found", f"there is no queue {name!r}. See: piecework queue list")


class Unavailable(PieceworkError):
    """No writer answered. `writer` is where a standby last saw one."""

    def __init__(self, message: str, writer: str | None = None) -> None:
        super().__init__(message)
        self.writer = writer


class Closed(PieceworkError, RuntimeError):
    """A connection was used after its end."""

    def __init__(self) -> None:
        super().__init__("this connection is closed. Use it inside its `with` block.")
