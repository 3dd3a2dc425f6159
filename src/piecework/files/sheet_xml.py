"""What a sheet's XML says and the workbook library hides: formulas with no value, trimmed spaces, early dates."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Final
from xml.etree.ElementTree import Element, iterparse, parse
from zipfile import ZipFile

# A cell's row and column, from 0.
Place = tuple[int, int]

_FORMULA_OR_BARE_SPACE: Final = re.compile(rb"[<:](?:f[\s/>]|t>\s)")
_SPACE_AT_THE_END: Final = re.compile(rb"</(?<=\s</)(?:\w+:)?t>")
_CHUNK_BYTES: Final = 1 << 20
_OVERLAP_BYTES: Final = 64
_KEEP_SPACES: Final = "{http://www.w3.org/XML/1998/namespace}space"
_ESCAPE: Final = re.compile(r"_x([0-9A-Fa-f]{4})_")
_BUILT_IN_DATE_FORMATS: Final = frozenset({"14", "15", "16", "17", "22"})
_LITERAL_IN_FORMAT: Final = re.compile(r'"[^"]*"|\[[^]]*]|[\\_*].')
_DATE_IN_FORMAT: Final = re.compile("[dy]|mmm", re.IGNORECASE)


@dataclass
class HiddenFacts:
    uncalculated: list[Place] = field(default_factory=list)
    # By row and column: the whole of each text that the library trims.
    untrimmed: dict[int, dict[int, str]] = field(default_factory=dict)
    # The library gives a time of day for every date up to the start of the calendar. These cells hold none.
    not_times: set[Place] = field(default_factory=set)


def hidden_facts(file: IO[bytes], sheet_name: str, *, has_times: bool) -> HiddenFacts:
    with ZipFile(file) as archive:
        book = _Workbook(archive)
        sheet, facts = book.sheet_part(sheet_name), HiddenFacts()
        shared = book.untrimmed_shared_texts()
        if not (has_times or shared or book.may_hide_anything(sheet)):
            return facts
        date_styles = book.date_styles()
        for place, cell in _cells(book.elements(sheet, "row")):
            namespace, type = cell.tag.removesuffix("c"), cell.get("t", "n")
            value, inline = cell.findtext(namespace + "v"), cell.find(namespace + "is")
            if inline is None and cell.find(namespace + "f") is not None:
                # Only text can be empty. Some libraries store 0, and ask the spreadsheet to work out the real value.
                is_missing = value is None or (not value and type != "str")
                if is_missing or (value == "0" and type == "n" and book.awaits_calculation):
                    facts.uncalculated.append(place)
            text = _untrimmed(inline) if inline is not None else shared.get(value) if type == "s" else None
            if text is not None:
                facts.untrimmed.setdefault(place[0], {})[place[1]] = text
            if has_times and value and type == "n" and float(value) < (1 if cell.get("s", "0") in date_styles else 0):
                facts.not_times.add(place)
        return facts


def cell_name(place: Place) -> str:
    letters, column = "", place[1] + 1
    while column:
        column, letter = divmod(column - 1, 26)
        letters = chr(ord("A") + letter) + letters
    return f"{letters}{place[0] + 1}"


class _Workbook:
    """The parts of an .xlsx archive."""

    def __init__(self, archive: ZipFile) -> None:
        self._archive = archive
        self._names = {name.replace("\\", "/").lower(): name for name in archive.namelist()}
        main = self._links("")["officeDocument"]
        self._root, self._parts = self._tree(main), self._links(main)
        self.awaits_calculation = any(
            each.get("fullCalcOnLoad") in ("1", "true") for each in self._root.iterfind("{*}calcPr")
        )

    def sheet_part(self, name: str) -> str:
        sheet = {each.get("name"): each for each in self._root.iterfind("{*}sheets/{*}sheet")}[name]
        return self._parts[{key.rpartition("}")[2]: value for key, value in sheet.items()}["id"]]

    def may_hide_anything(self, part: str) -> bool:
        """A search of the bytes spares most sheets a second parse, which is several times slower than the first."""
        with self._open(part) as stream:
            window = b""
            while chunk := stream.read(_CHUNK_BYTES):
                window = window[-_OVERLAP_BYTES:] + chunk
                if _FORMULA_OR_BARE_SPACE.search(window) or _SPACE_AT_THE_END.search(window):
                    return True
        return False

    def untrimmed_shared_texts(self) -> dict[str | None, str]:
        """By the number with which a cell refers to each."""
        part = self._parts.get("sharedStrings", "")
        if part not in self._names or not self.may_hide_anything(part):
            return {}
        texts = map(_untrimmed, self.elements(part, "si"))
        return {str(number): text for number, text in enumerate(texts) if text is not None}

    def date_styles(self) -> set[str]:
        """The numbers of the styles that show a day, a month or a year."""
        if (part := self._parts.get("styles", "")) not in self._names:
            return set()
        styles, formats = self._tree(part), set(_BUILT_IN_DATE_FORMATS)
        for format in styles.iterfind("{*}numFmts/{*}numFmt"):
            if _DATE_IN_FORMAT.search(_LITERAL_IN_FORMAT.sub("", format.get("formatCode", ""))):
                formats.add(format.attrib["numFmtId"])
        used = styles.iterfind("{*}cellXfs/{*}xf")
        return {str(number) for number, style in enumerate(used) if style.get("numFmtId") in formats}

    def elements(self, part: str, tag: str) -> Iterator[Element]:
        """Each is emptied once it has been used, so that the part is never in memory whole."""
        ending = "}" + tag
        with self._open(part) as stream:
            for _, element in iterparse(stream):
                if element.tag.endswith(ending):
                    yield element
                    element.clear()

    def _links(self, part: str) -> dict[str, str]:
        """The parts to which this one links, by the link's id and by its type."""
        folder, name = posixpath.split(part)
        return {
            key: posixpath.normpath(posixpath.join(folder, link.attrib["Target"])).lstrip("/").lower()
            for link in self._tree(posixpath.join(folder, "_rels", name + ".rels"))
            for key in (link.attrib["Id"], posixpath.basename(link.attrib["Type"]))
        }

    def _tree(self, part: str) -> Element:
        with self._open(part) as stream:
            return parse(stream).getroot()

    def _open(self, part: str) -> IO[bytes]:
        return self._archive.open(self._names[part])


def _cells(rows: Iterator[Element]) -> Iterator[tuple[Place, Element]]:
    """A row or a cell that does not give its place follows the one before it."""
    row_number = 0
    for row in rows:
        row_number, column = int(row.get("r", row_number + 1)), 0
        for cell in row:
            if name := cell.get("r"):
                letters, column = name.rstrip("0123456789"), 0
                row_number = int(name.removeprefix(letters))
                for letter in letters.upper():
                    column = column * 26 + ord(letter) - ord("A") + 1
            else:
                column += 1
            yield (row_number - 1, column - 1), cell


def _untrimmed(string: Element) -> str | None:
    """The whole text, if a piece of it has outer spaces without the mark that keeps them, as openpyxl writes some."""
    tag = string.tag[: string.tag.index("}") + 1] + "t"
    if all(not piece.text or piece.text == piece.text.strip() or piece.get(_KEEP_SPACES) for piece in string.iter(tag)):
        return None
    pieces = string.findall("{*}t") + string.findall("{*}r/{*}t")
    return _ESCAPE.sub(lambda escape: chr(int(escape[1], 16)), "".join(piece.text or "" for piece in pieces))
