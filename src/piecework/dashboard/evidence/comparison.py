"""Which of a task's results agree, and where the others differ."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import aclosing, suppress
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import partial
from hashlib import sha256
from typing import Final, NamedTuple

import msgspec

from piecework.dashboard.evidence import display
from piecework.dashboard.evidence.display import MOST_PARSED_BYTES
from piecework.dashboard.evidence.items import EvidenceItem, attachments_of, item_of
from piecework.dashboard.evidence.pieces import Piece, pieces_of
from piecework.dashboard.page_request import PageRequest
from piecework.local.threads import in_thread
from piecework.protocol import formats, json_values
from piecework.protocol.attachments import SALT_BYTES
from piecework.protocol.errors import PieceworkError
from piecework.protocol.limits import MAX_ATTACHMENT_BYTES
from piecework.protocol.parts import MAX_FILES
from piecework.protocol.records import Job
from piecework.protocol.text import visible

# difflib's time grows faster than its input, so it gets only this many lines, from the first that differs.
_MOST_LINES: Final = 600
_CONTEXT_LINES: Final = 2
_CONTEXT_CHARS: Final = 60
_MOST_CHANGED_CHARS: Final = 400
_MOST_DIFFS: Final = 3

# 1.0 and 1 are the same number, as they are to `agree=`.
_decode = msgspec.json.Decoder(float_hook=lambda text: int(x) if (x := float(text)).is_integer() else x).decode


class Line(NamedTuple):
    """A line of a diff. `change` is "same", "removed", "added" or "gap", and `marked` is the part that differs."""

    change: str
    number: int = 0
    before: str = ""
    marked: str = ""
    after: str = ""


@dataclass(frozen=True)
class Difference:
    label: str
    note: str = ""
    lines: tuple[Line, ...] = ()


@dataclass(frozen=True)
class Compared:
    """A task's result. Those with the same `letter` agree, and A has the most support."""

    job: Job
    item: EvidenceItem
    letter: str | None = None
    support: int = 0
    differences: tuple[Difference, ...] = ()


class _Answer(NamedTuple):
    """A result's pieces by their place in the value, with None for the value itself, and what each is compared by."""

    pieces: dict[object, Piece]
    marks: dict[object, object]


async def compare(request: PageRequest, jobs: list[Job]) -> list[Compared]:
    items = {job.id: EvidenceItem("results", job.result_hash or b"") for job in jobs}
    answers: dict[int, _Answer] = {}
    async for holder, attachment in attachments_of(request, "results", jobs):
        items[holder.id] = await item_of(request, holder, items[holder.id].hash, attachment)
        pieces, count = await pieces_of(request, holder, attachment, slice(MAX_FILES + 1))
        placed: dict[object, Piece] = {piece.part and piece.part.path: piece for piece in pieces}
        # A result whose stored value is out of reach is left uncompared.
        with suppress(PieceworkError):
            marks: dict[object, object] = {place: await _mark(piece) for place, piece in placed.items()}
            if len(placed) < count:
                marks["the rest"] = sha256(attachment[SALT_BYTES:]).digest()
            answers[holder.id] = _Answer(placed, marks)
    if len(answers) < 2:
        return [Compared(job, items[job.id]) for job in jobs]
    groups = {
        id: tuple(sorted(other for other in answers if answers[other].marks == answers[id].marks)) for id in answers
    }
    ranked = sorted(set(groups.values()), key=lambda group: (-len(group), group))
    differences = {group: await _differences(answers[ranked[0][0]], answers[group[0]]) for group in ranked[1:]}
    return [
        Compared(job, items[job.id], chr(ord("A") + ranked.index(group)), len(group), differences.get(group, ()))
        if (group := groups.get(job.id))
        else Compared(job, items[job.id])
        for job in jobs
    ]


def _type_of(piece: Piece) -> str:
    return piece.declared.name if piece.declared else "a file" if piece.content.sha256 and piece.part else "bytes"


async def _normal_json(piece: Piece) -> bytes | None:
    """JSON in one form for each value, if the piece is JSON that is short enough to parse."""
    with suppress(ValueError, msgspec.MsgspecError):
        if piece.declared == formats.JSON and piece.content.size <= MOST_PARSED_BYTES:
            json_values.require_shallow(json := await piece.content.read(0, MOST_PARSED_BYTES))
            return json_values.encode_sorted(_decode(json))
    return None


async def _mark(piece: Piece) -> tuple[str, bytes]:
    if (json := await _normal_json(piece)) is not None:
        return _type_of(piece), sha256(json).digest()
    if piece.content.sha256 is not None:
        return _type_of(piece), piece.content.sha256
    digest = sha256()
    async with aclosing(piece.content.stream()) as stream:
        async for data in stream:
            digest.update(data)
    return _type_of(piece), digest.digest()


async def _differences(leading: _Answer, other: _Answer) -> tuple[Difference, ...]:
    places = [at for at in leading.marks | other.marks if leading.marks.get(at) != other.marks.get(at)]
    found = [await _difference(leading.pieces.get(at), other.pieces.get(at)) for at in places[:_MOST_DIFFS]]
    if len(places) > _MOST_DIFFS:
        found.append(Difference("", f"{len(places) - _MOST_DIFFS:,} more parts differ."))
    return tuple(found)


async def _difference(old: Piece | None, new: Piece | None) -> Difference:
    if old is None or new is None:
        only = old or new
        if only is None:
            return Difference("", "It has too many parts to compare each.")
        return Difference(only.label, "Only A has this part." if old else "A does not have this part.")
    notes = [f"A is {_type_of(old)}, and this is {_type_of(new)}."] * (_type_of(old) != _type_of(new))
    try:
        texts = [await _text_of(piece) for piece in (old, new)]
    except PieceworkError as error:
        return Difference(new.label, str(error))
    if texts[0] is None or texts[1] is None:
        sizes = f"A has {old.content.size:,} bytes, and this has {new.content.size:,}."
        return Difference(new.label, " ".join([*notes, "The contents differ.", sizes]))
    lines, is_whole = await in_thread(partial(diff, texts[0], texts[1]))
    if not is_whole or max(old.content.size, new.content.size) > _most_read(await new.format()):
        notes.append("It is too long to compare to the end here. Download both for the rest.")
    if new.declared == formats.JSON and new.content.size > MOST_PARSED_BYTES:
        notes.append("JSON over 1 MiB is compared as it was written, so the order of keys counts.")
    return Difference(new.label, " ".join(notes), tuple(lines))


def _most_read(format: formats.Format) -> int:
    return MAX_ATTACHMENT_BYTES if format.shown_as == "text" else MOST_PARSED_BYTES // 4


async def _text_of(piece: Piece) -> str | None:
    format = await piece.format()
    if format.shown_as in ("image", "audio", "video"):
        return None
    json = await _normal_json(piece)
    data = await piece.content.read(0, _most_read(format)) if json is None else display.indented(json)
    return piece.as_text(data, format)


def diff(old: str, new: str) -> tuple[list[Line], bool]:
    """The lines that differ, with a few around them, and whether that is all of them."""
    start = _common_length(old, new)
    for _ in range(_CONTEXT_LINES + 1):
        start = max(0, old.rfind("\n", 0, start))
    start += old[start : start + 1] == new[start : start + 1] == "\n"
    skipped = old.count("\n", 0, start)
    (a, a_rest), (b, b_rest) = _first_lines(old[start:]), _first_lines(new[start:])
    groups = list(SequenceMatcher(None, a, b, autojunk=len(b) > 200).get_grouped_opcodes(_CONTEXT_LINES))
    is_whole = a_rest == b_rest
    if not is_whole and len(groups) > 1 and groups[-1][-1][0] != "equal":
        # The two were cut off at different places, which is no difference between them.
        _, a_from, _, b_from, _ = groups.pop()[0]
        is_whole = "".join(a[a_from:]) + a_rest == "".join(b[b_from:]) + b_rest
    lines: list[Line] = []
    for group in groups:
        lines += [Line("gap")] if lines else []
        for change, a_from, a_to, b_from, b_to in group:
            removed, added = a[a_from:a_to], b[b_from:b_to]
            if change == "equal":
                lines += [Line("same", skipped + at, _start_of(line)) for at, line in enumerate(added, b_from + 1)]
            else:
                lines += _changed("removed", skipped + a_from, removed, added)
                lines += _changed("added", skipped + b_from, added, removed)
    return lines, is_whole


def _common_length(one: str, other: str) -> int:
    """Halves the range each time, since a loop over a few million characters would take a second."""
    return bisect_left(range(min(len(one), len(other))), True, key=lambda at: not other.startswith(one[: at + 1]))


def _first_lines(text: str) -> tuple[list[str], str]:
    """Lines with their ends, and the rest of the text."""
    *whole, rest = text.split("\n", _MOST_LINES)
    lines = [line + "\n" for line in whole]
    return (lines, rest) if len(lines) == _MOST_LINES or not rest else ([*lines, rest], "")


def _changed(change: str, skipped: int, lines: list[str], others: list[str]) -> Iterator[Line]:
    for at, line in enumerate(lines):
        # A line with no counterpart differs as a whole.
        other = others[at] if len(others) == len(lines) else line[-1:] * line.endswith("\n")
        start = _common_length(line, other) if len(others) == len(lines) else 0
        end = len(line) - _common_length(line[start:][::-1], other[start:][::-1])
        before = "…" * (start > _CONTEXT_CHARS) + visible(line[max(0, start - _CONTEXT_CHARS) : start])
        marked = _start_of(line[start:end].replace("\n", "\\n"), _MOST_CHANGED_CHARS)
        yield Line(change, skipped + at + 1, before, marked, _start_of(line[end:], _CONTEXT_CHARS))


def _start_of(line: str, most: int = 2 * _CONTEXT_CHARS) -> str:
    line = line.removesuffix("\n")
    return visible(line[:most]) + "…" * (len(line) > most)
