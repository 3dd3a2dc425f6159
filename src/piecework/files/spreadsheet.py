"""Strangers' text, made fit for a cell of a CSV file that a spreadsheet will open."""

import re
from typing import Final

_NUMBER: Final = re.compile(r"[-+]?[0-9]+(?:[.,][0-9]+)?(?:[eE][-+]?[0-9]+)?")
_FORMULA_START: Final = re.compile(r'[\s"]*+[-+=@]')
# A spreadsheet that expects another delimiter than the file's ignores the quotes, and begins a cell at any of these.
# There a sign counts only before a call of a function or a program, so lists and negative numbers stay as they are.
_FORMULA_INSIDE: Final = re.compile(r'(?<=[;,\t\r\n])(?=[ "]*+(?:=|[-+@][^;,\t\r\n]*?(?:\w\(|\|)))')


def as_cell(text: str, *, may_be_number: bool = True) -> str:
    """`text` with an apostrophe wherever a formula could begin."""
    if _FORMULA_START.match(text) and not (may_be_number and _NUMBER.fullmatch(text)):
        text = f"'{text}"
    return _FORMULA_INSIDE.sub("'", text)
