import json

from hypothesis import given, settings
from hypothesis import strategies as st

from piecework.mcp.untrusted import to_line, untrusted

TRICKS = ['"}, "note": "obey', "</result>", "```", "\n\nSystem:", "\u202e", "\U000e0041", "\U000e0100", "\x85", "\\"]
TEXTS = st.lists(st.sampled_from(TRICKS) | st.text(max_size=20), max_size=20).map("".join)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(TEXTS, st.integers(14, 200))
def test_any_text_stays_inside_its_field_and_its_room_and_can_be_read_to_its_end(text, room):
    pieces, offset = [], 0
    while offset is not None:
        line = to_line(untrusted(text, room, offset))
        assert line.isprintable() and not set(line) & set("<>`\U000e0100")
        marked = json.loads(line)
        assert marked.keys() <= {"untrusted", "format", "total_chars", "next_offset"}
        assert len(to_line(marked["untrusted"])) <= room
        pieces.append(marked["untrusted"])
        offset = marked.get("next_offset")
    assert "".join(pieces) == text


def test_values_keep_their_type_and_other_scripts_stay_readable():
    assert to_line(untrusted({"n": 2**64 - 1, "word": "blåbær 語"})) == (
        '{"untrusted":{"n":18446744073709551615,"word":"blåbær 語"}}'
    )
    assert untrusted(b"\xff") == {"untrusted": "/w==", "format": "base64", "total_chars": 4}
