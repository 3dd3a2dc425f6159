"""Writes instructions.md, and the tables of options in sdk.md, from their declarations.

Run: python docs/reference.py
"""

import inspect
import json
import re
from pathlib import Path

from piecework.client.options import options_of
from piecework.protocol import instructions
from piecework.protocol.json_form import schemas
from piecework.protocol.limits import SECOND
from piecework.protocol.queries import QUERIES
from piecework.protocol.records import KeyGrant, PublishedKind, Schedule
from piecework.protocol.units import show_duration

PAGE = Path(__file__).with_name("instructions.md")
SDK_PAGE = PAGE.with_name("sdk.md")

RECORDS = (KeyGrant, PublishedKind, Schedule)

INTRODUCTION = """\
# Instructions, reads and records

Every field of the [wire protocol](protocol.md), with its range and its default. [rules.md](rules.md) says what the
instructions do. `python docs/reference.py` writes this page from the declarations in `piecework.protocol`.

| Type | Is |
|---|---|
| amount | Base units, up to 2^64 - 1. In JSON, a string of digits. |
| integer | From 0 to 2^64 - 1, unless a range is given. A field that ends in `_ms` is milliseconds, and one in `_bps` hundredths of a percent. |
| name | Up to 64 letters, digits and `_ . : / -`, the first a letter, a digit or `_` |
| address | An Ed25519 public key in base58 |
| hash | An attachment's SHA-256. In JSON, 64 lower-case hex digits. |
"""  # noqa: E501

# What a declaration cannot say: what null stands for, and rules between fields.
NOTES = {
    "create_queue": "Null means a bare majority for `arbiter_threshold`, 10 tokens for `min_stake`, 0.002 tokens for "
    "`job_rent` and no cap for `slash_cap_bps` or `lapse_cap_bps`. "
    "The arbiters are distinct, and the threshold is over half of them.",
    "create_job": "`timeout_ms` is at least the queue's `min_timeout_ms`. `review_ms` is at most the queue's, which "
    "null stands for. `not_before` is a time. Null `workers` means anyone. "
    "`heartbeat_ms` is 0 for none, or at least the queue's `min_timeout_ms`, to which the default is raised.",
    "claim_job": "Give `job` or `queue`. `kinds` (null for any), `min_reward` and `limit` go with `queue`. "
    "`avoid` has creators, and `avoid_kinds` pairs of a creator and a kind.",
    "submit_result": "A null `attempt` matches any.",
    "fail_job": "A null `attempt` matches any.",
    "release_job": "A null `attempt` or `holder` matches any.",
    "grant": "A null `cap` is no limit, and with `per_ms` it starts afresh in each period. `expires_ms` is a time.",
    "create_schedule": "The job's fields are as in `create_job`. `budget` is at least `reward`.",
    "create_task": "`min_results` is at most `seats`.",
    "open_bidding": "Null keeps the task's last `price` or `seats`.",
}


def page() -> str:
    replies = [query.reply_type() for query in QUERIES]
    _, declared = schemas([*instructions.INSTRUCTIONS.values(), *QUERIES, *replies, *RECORDS], "{name}")
    parts = [INTRODUCTION, "## Instructions\n", 'Each is an object with its name in `"op"`.\n']
    for name, instruction in vars(instructions).items():
        if instruction in list(instructions.INSTRUCTIONS.values()):
            parts += _section(f"`{instruction.op()}`", declared[name], NOTES.get(instruction.op()))
    parts.append("## Reads\n")
    for query in QUERIES:
        parts += _section(f"`{query.method} {query.path}`", declared[query.__name__])
    parts += ["## Records\n", "In MessagePack each is an array of these fields, in this order.\n"]
    for record in (
        "Job",
        "Vote",
        "Delay",
        "Task",
        "Bid",
        "Queue",
        "Terms",
        "Worker",
        "Account",
        "Totals",
        "Rotation",
        "Event",
        "JobNews",
        "RunFailure",
        *(record.__name__ for record in RECORDS),
    ):
        parts += _section(record, declared[record], defaults=False)
    return "\n".join(parts)


def sdk_page() -> str:
    def table(marked: re.Match) -> str:
        rows = ["| Option | Default | Meaning |", "|---|---|---|"]
        for name, option in options_of(instructions.INSTRUCTIONS[marked[1]]).items():
            is_duration = option.field.endswith("_ms") and isinstance(option.default, int)
            rows.append(
                f"| `{name}` | {option.default // SECOND if is_duration else option.default} | {option.meaning} |"
            )
        return "\n".join([f"<!-- options of {marked[1]} -->", *rows, ""])

    return re.sub(r"<!-- options of (\w+) -->\n(?:\|.*\n)*", table, SDK_PAGE.read_text())


def _section(title: str, schema: dict, note: str | None = None, *, defaults: bool = True) -> list[str]:
    text = " ".join([*inspect.cleandoc(schema.get("description", "")).split(), *([note] if note else [])])
    rows = [
        [f"`{name}`", _type(name, field), *([_default(name, field, schema)] if defaults else [])]
        for name, field in schema["properties"].items()
        if name != "op"
    ]
    head = ["Field", "Type", "Default"][: 2 + defaults]
    table = "".join(f"| {' | '.join(row)} |\n" for row in [head, ["---"] * len(head), *rows])
    return [f"### {title}\n", *([f"{text}\n"] if text else []), *([table] if rows else [])]


def _type(name: str, field: dict) -> str:
    match field:
        case {"anyOf": options}:
            return ", or ".join(_type(name, option) for option in options)
        case {"$ref": "CreateJob"}:
            return "[`create_job`](#create_job)"
        case {"$ref": record}:
            return f"[{record}](#{record.lower()})"
        case {"enum": values}:
            return ", ".join(f"`{value}`" for value in values)
        case {"format": "amount", "pattern": pattern}:
            return "amount, at least 1" if "?!" in pattern else "amount"
        case {"format": "bytes"}:
            return "bytes, as hex in JSON"
        case {"pattern": pattern} if pattern.startswith("^[a-z]"):
            return "up to 31 lower-case letters, digits and `. _ -`, the first a letter"
        case {"pattern": pattern} if pattern.startswith("^http"):
            return "an http or https URL"
        case {"format": "hash"}:
            return "hash"
        case {"type": "integer", "maximum": most}:
            return f"integer, {field['minimum']} to {'2^63 - 1' if most == 2**63 - 1 else _number(name, most)}"
        case {"type": "integer", "minimum": least} if least:
            return f"integer, at least {least}"
        case {"prefixItems": items}:
            return " and ".join(_type(name, item) for item in items)
        case {"type": "array", "items": item}:
            count = f"{field.get('minItems', 0)} to {field['maxItems']:,} " if "maxItems" in field else ""
            return f"list of {count}({_type(name, item)})"
        case {"type": "object", "additionalProperties": {"anyOf": _}}:
            count = f"up to {field['maxProperties']} " if "maxProperties" in field else ""
            return f"map from {count}names to text or numbers"
        case {"type": "object"}:
            return "map from state to count"
        case {"minLength": 32, "maxLength": 44}:
            return "address"
        case {"pattern": pattern}:
            return "name" if "\\w" in pattern else "address" if "32,44" in pattern else "64 hex digits"
        case {"maxLength": most}:
            return f"text, {field.get('minLength', 0)} to {most} characters"
    return {"string": "text"}.get(field["type"], field["type"])


def _default(name: str, field: dict, schema: dict) -> str:
    if name in schema["required"]:
        return "required"
    value = field.get("default", [])
    return _number(name, value) if type(value) is int else f"`{json.dumps(value)}`"


def _number(name: str, value: int) -> str:
    return f"{value:,} ({show_duration(value)})" if name.endswith("_ms") and value >= SECOND else f"{value:,}"


if __name__ == "__main__":
    PAGE.write_text(page())
    SDK_PAGE.write_text(sdk_page())
