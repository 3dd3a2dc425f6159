"""What the rules need in order to run the log of an earlier version to the same outcomes and events."""

from collections.abc import Mapping
from typing import Any, Final, TypeVar

from msgspec import Raw
from msgspec.structs import replace

from piecework.protocol import instructions as i
from piecework.protocol.instructions import Instruction
from piecework.protocol.records import Account, Job, Queue, Worker
from piecework.protocol.transactions import Message, Outcome, fields_sent, read_instructions

Record = TypeVar("Record")

EARLIER_VERSIONS: Final = (1,)

_ADDED_AFTER_1: Final = (
    *(i.SetBlock, i.ReleaseJob, i.ReclaimSilent, i.EndJob, i.CreateSchedule, i.RemoveSchedule, i.FireSchedule),
    *(i.Grant, i.Revoke, i.RotateKey, i.NameMember, i.RemoveMember, i.PublishKind, i.UnpublishKind),
)
_TERMS_OF_1: Final = {
    "fair_share": False,
    "lapse_cap_bps": None,
    "others_first": False,
    "cancel_pay_bps": 10_000,
    "invite_creators": False,
    "close_after_ms": None,
}
# Version 1 refused an instruction that had any of these fields. Every instruction has an "op".
_UNKNOWN_TO_1: Final[dict[type, set[str]]] = {
    i.CreateQueue: set(_TERMS_OF_1),
    i.SetAccess: {"posting"},
    i.CreateJob: {"workers", "exclude", "newcomer_limit", "heartbeat_ms", "needs", "after"},
    i.CreateTask: {"workers", "exclude", "heartbeat_ms", "needs"},
    i.ClaimJob: {"avoid", "avoid_kinds", "heartbeats", "offers"},
    i.PlaceBid: {"heartbeats", "offers"},
    i.CancelJob: {"running"},
    i.FailJob: {"final", "retry_after_ms"},
    **{added: {"op"} for added in _ADDED_AFTER_1},
}
_DEFAULTS_OF_1: Final[dict[type, dict[str, Any]]] = {
    i.CreateQueue: {"dispute_bond_bps": 0, **_TERMS_OF_1},
    i.SetAccess: {"posting": False},
    i.CreateJob: {"heartbeat_ms": 0},
    i.CreateTask: {"heartbeat_ms": 0},
}
# What the rules now note as they run a log of version 1, and its own release did not store. No outcome in a queue of
# that version depends on these.
_NOT_STORED_BY_1: Final[dict[type, tuple[str, ...]]] = {
    Account: ("disputes_open", "disputes_lapsed"),
    Queue: ("disputes_open", "disputes_lapsed", "disputes_ruled", "closed_jobs", "closed_tasks"),
    Worker: ("disputes_open", "disputes_lapsed", "disputes_won"),
    Job: ("failed_by", "setback"),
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
