"""Strangers' text, made fit to show in a terminal, a log or a page."""

import re
from typing import Final

# Controls, line separators, and what hides, reorders or cannot encode the text around it.
_UNSEEN: Final = "\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ud800-\udfff\ufeff"
UNSEEN_IN_TEXT: Final = re.compile(f"[{_UNSEEN}]")
_UNSEEN_IN_LINE: Final = re.compile(f"[{_UNSEEN}\t\n]")


def visible(text: str, *, lines: bool = True) -> str:
    """`text` with those characters spelled out, as in `\\x1b`. With `lines`, newlines and tabs stay."""
    unseen = UNSEEN_IN_TEXT if lines else _UNSEEN_IN_LINE
    return unseen.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
