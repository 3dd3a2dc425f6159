"""What the rules need in order to run the log of an earlier version to the same outcomes and events."""

from collections.abc import Mapping
from typing import Any, Final, TypeVar

from msgspec import Raw
from msgspec.structs import replace

from piecework.protocol.instructions import (
    CancelJob,
    ClaimJob,
    CreateJob,
    CreateQueue,
    CreateTask,
    Instruction,
    PlaceBid,
    ReclaimSilent,
    ReleaseJob,
    SetBlock,
)
from piecework.protocol.records import Account, Job, Queue, Worker
from piecework.protocol.transactions import Message, Outcome, fields_sent, read_instructions

Record = TypeVar("Record")

EARLIER_VERSIONS: Final = (1,)

# Version 1 refused an instruction that had any of these fields. Every instruction has an "op".
_UNKNOWN_TO_1: Final[dict[type, set[str]]] = {
    CreateQueue: {"fair_share", "lapse_cap_bps", "others_first", "cancel_pay_bps"},
    CreateJob: {"workers", "exclude", "newcomer_limit", "heartbeat_ms", "needs"},
    CreateTask: {"workers", "exclude", "heartbeat_ms", "needs"},
    ClaimJob: {"avoid", "avoid_kinds", "heartbeats", "offers"},
    PlaceBid: {"heartbeats", "offers"},
    CancelJob: {"running"},
    **{added: {"op"} for added in (SetBlock, ReleaseJob, ReclaimSilent)},
}
_DEFAULTS_OF_1: Final[dict[type, dict[str, Any]]] = {
    CreateQueue: {
        "dispute_bond_bps": 0,
        "fair_share": False,
        "lapse_cap_bps": None,
        "others_first": False,
        "cancel_pay_bps": 10_000,
    },
    CreateJob: {"heartbeat_ms": 0},
    CreateTask: {"heartbeat_ms": 0},
}
# What the rules now note as they run a log of version 1, and its own release did not store. No outcome in a queue of
# that version depends on these.
_NOT_STORED_BY_1: Final[dict[type, tuple[str, ...]]] = {
    Account: ("disputes_open", "disputes_lapsed"),
    Queue: ("disputes_open", "disputes_lapsed", "disputes_ruled"),
    Worker: ("disputes_open", "disputes_lapsed", "disputes_won"),
    Job: ("failed_by",),
}


def read_logged(version: int, message: bytes, opened: Message) -> list[Instruction | Outcome]:
    """The instructions of a message in the log, as the version that made its entry read them."""
    orders = read_instructions(message, opened)
    if version == 1:
        for at, order in enumerate(orders):
            if isinstance(order, Instruction) and type(order) in _UNKNOWN_TO_1:
                orders[at] = _as_in_version_1(order, fields_sent(message, opened.instructions[at]))
    return orders


def _as_in_version_1(order: Instruction, sent: Mapping[str, Raw]) -> Instruction | Outcome:
    if not _UNKNOWN_TO_1[type(order)].isdisjoint(sent):
        return Outcome(code="invalid", message="version 1 of the rules does not have this instruction or field.")
    if defaults := _DEFAULTS_OF_1.get(type(order)):
        return replace(order, **{name: value for name, value in defaults.items() if name not in sent})
    return order


def with_history_of(source: object, record: Record) -> Record:
    """`record`, with the values that `source` has in the fields that version 1 did not store."""
    if type(source) is not type(record) or (names := _NOT_STORED_BY_1.get(type(record))) is None:
        return record
    untyped: Any = record
    completed: Record = replace(untyped, **{name: getattr(source, name) for name in names})
    return completed
