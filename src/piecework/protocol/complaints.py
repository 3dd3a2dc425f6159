"""What msgspec says of an instruction's fields, in words for the person who gave their values."""

import re
from typing import Final

from piecework.protocol.instructions import Instruction
from piecework.protocol.json_form import field_forms
from piecework.protocol.units import show_duration

_OF_A_FIELD: Final = re.compile(r"(?P<problem>.*) - at `(?P<key>key` in `)?\$\.(?P<field>\w+)(?P<inner>[^`]*)`")
_BOUND: Final = re.compile(r"Expected `(?P<type>\w+)`(?P<length> of length)? (?P<sign>[<>]=) (?P<bound>-?\d+)\S*")
# By a part of the pattern that no other has.
_PATTERNS: Final = {
    "w.:/-]": "be made of letters, digits and _ . : / -, and begin with no punctuation",
    "[a-z0-9._-]": "be made of a-z, 0-9 and . _ -, and begin with a letter",
    "https?://": "be an http:// or https:// URL, in ASCII and with no spaces",
}


def in_plain_words(error: str, instruction: type[Instruction]) -> str:
    """A value of the wrong type is a programmer's mistake, and keeps msgspec's words."""
    found = _OF_A_FIELD.fullmatch(error)
    need = found and _need(found["problem"], found["field"], instruction)
    if not (found and need):
        return f"{instruction.op()}: {error}"
    field = found["field"].removesuffix("_ms")
    subject = f"each name in {field}" if found["key"] else f"each value in {field}" if found["inner"] else field
    return f"{subject} has to {need}."


def _need(problem: str, field: str, instruction: type[Instruction]) -> str | None:
    if problem.startswith("Expected `str` matching regex"):
        return next((words for part, words in _PATTERNS.items() if part in problem), None)
    if not (found := _BOUND.fullmatch(problem)):
        return None
    side, bound = "at least" if found["sign"] == ">=" else "at most", int(found["bound"])
    if found["length"]:
        unit = {"str": "character", "bytes": "byte"}.get(found["type"], "item")
        return f"have {side} {bound:,} {unit}{'s' * (bound != 1)}"
    if field_forms(instruction).get(field) == "decimal":
        # The bound is in base units, and people write tokens.
        return "be above 0" if bound else "be 0 or more"
    return f"be {side} {show_duration(bound) if field.endswith('_ms') else format(bound, ',')}"
