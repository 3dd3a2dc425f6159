"""An annotation decodes and validates a value that has arrived."""

import datetime
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

import msgspec
import numpy
import pydantic
import pytest
from numpy.typing import NDArray

from piecework import File, Refused
from piecework.protocol.attachments import pack, unpack
from piecework.protocol.typed import WrongType, decoder_for
from piecework.worker.calls import Callee

DAY = datetime.date(2030, 1, 31)


class User(pydantic.BaseModel, strict=True):
    id: int = pydantic.Field(gt=0, alias="userId")
    born: datetime.date = DAY
    home: pydantic.HttpUrl | None = None


class Upload(pydantic.BaseModel, arbitrary_types_allowed=True):
    raw: bytes
    file: File
    vector: numpy.ndarray


class Size(msgspec.Struct):
    width: int
    icon: bytes = b""


@dataclass
class Tree:
    size: Size
    owner: User | None = None
    children: "list[Tree]" = field(default_factory=list)
    extra: object = None


class Row(TypedDict):
    day: datetime.date


@dataclass
class Live:
    line: socket.socket


def decoded(annotation, value):
    return decoder_for(annotation)(unpack(pack(value)))


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Tree, Tree(Size(1, b"\xff"), User(userId=2), [Tree(Size(3))], {"any": 1})),
        (list[User | Upload], [User(userId=1, home="https://example.com/")]),
        (tuple[datetime.date, float], (DAY, 1.0)),
        (Row, {"day": DAY, "undeclared": 1}),
        (str | None, None),
    ],
)
def test_a_value_arrives_as_its_type(annotation, value):
    assert decoded(annotation, value) == value


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (Tree, {"size": {"width": "1"}}, r"Expected `int`, got `str` - at `\$.size.width`"),
        (Tree, {"size": {"width": 1, "icon": "YWJj"}}, r"\$.size.icon"),
        (Tree, {"size": {"width": 1}, "owner": {"userId": 0}}, r"greater than 0 - at `\$.userId` - at `\$.owner`"),
        (list[User], [{"userId": 1}, {}], r"required - at `\$\[1\].userId`"),
        (dict[str, File], {"video": "/etc/passwd"}, "Expected `File`, got `str`"),
        (Upload, {"raw": "", "file": "/etc/passwd", "vector": []}, r"\$.file"),
        (list[numpy.ndarray], [1], r"Expected an array, got `int` - at `\$\[0\]`"),
        (numpy.ndarray, [{}], "Expected an array"),
        (NDArray[numpy.int32], [0.5], "array of int32"),
        (NDArray[numpy.uint8], [256], "array of uint8"),
        (NDArray[numpy.float32], numpy.array([1e300]), "array of float32"),
        (numpy.ndarray, ["a", 1], "different types"),
        (dict[str, datetime.datetime], {"at": "20300131"}, r"ISO 8601, got 20300131 - at `\$.at`"),
        (list[datetime.datetime], [2030], r"ISO 8601, got 2030 - at `\$\[0\]`"),
        (int, "9007199254740993.0", "no point or exponent"),
        (bytes, "text", "Expected `bytes`"),
        (Row, [], "Expected `object`"),
    ],
)
def test_a_value_that_does_not_fit_names_its_field(annotation, value, message):
    with pytest.raises(WrongType, match=message):
        decoded(annotation, value)


def test_a_date_is_taken_for_its_midnight_only_where_a_time_belongs():
    fields = [("at", datetime.datetime), ("until", datetime.datetime | None), ("day", datetime.date), ("note", str)]
    visit, midnight = msgspec.defstruct("Visit", fields), datetime.datetime(2030, 1, 31)
    row = dict.fromkeys(dict(fields), "2030-01-31")
    assert decoded(visit, row) == visit(midnight, midnight, DAY, "2030-01-31")


@pytest.mark.parametrize(
    "annotation", [Any, object, "Missing", socket.socket, list[Live], Callable[[], int], Path, Size | Tree, 7, [int]]
)
def test_an_annotation_that_nothing_fits_has_no_decoder(annotation):
    assert decoder_for(annotation) is None


@pytest.mark.parametrize(
    "aliases",
    [
        {"alias": "userId"},
        {"serialization_alias": "userId"},
        {"validation_alias": "userId"},
        {"serialization_alias": "out", "validation_alias": "in"},
        {"serialization_alias": "out", "validation_alias": pydantic.AliasPath("user", "id")},
    ],
    ids=lambda aliases: "+".join(aliases),
)
def test_no_alias_turns_a_value_into_its_default(aliases):
    inner = pydantic.create_model("Inner", user_id=(int, pydantic.Field(0, **aliases)))
    outer = pydantic.create_model("Outer", users=(list[inner], ...))
    sent = inner.model_construct().model_copy(update={"user_id": 5})
    assert decoded(inner, sent).user_id == decoded(outer, outer(users=[sent])).users[0].user_id == 5
    assert unpack(pack(sent)) == {aliases.get("alias", "user_id"): 5}

    @pydantic.dataclasses.dataclass
    class Plain:
        user_id: int = pydantic.Field(0, **aliases)

    (plain := Plain()).user_id = 5
    assert decoded(Plain, plain).user_id == 5


def test_a_strict_model_can_hold_bytes_beside_a_date():
    class Scan(pydantic.BaseModel, strict=True):
        raw: bytes
        day: datetime.date

    assert decoded(Scan, scan := Scan(raw=b"\xff", day=DAY)) == scan


def test_a_handler_whose_dataclass_cannot_be_decoded_is_warned_of():
    def handler(live: Live):
        return live

    with pytest.warns(UserWarning, match="a field of Live"):
        assert Callee(handler, takes_batch=False).decode({"line": 1}) == {"line": 1}


def test_parts_travel_inside_a_model(tmp_path):
    (path := tmp_path / "a.bin").write_bytes(b"content")
    found = decoded(Upload, Upload(raw=b"\xff", file=File(path), vector=numpy.arange(2)))
    assert (found.raw, found.file, found.vector.tolist()) == (b"\xff", File(path), [0, 1])
    assert decoded(NDArray[numpy.float32], [1, 0.5]).dtype == "float32"


def test_a_whole_value_may_be_bytes_or_a_file(tmp_path):
    file = decoder_for(File, lambda: tmp_path)(b"content")
    assert decoder_for(bytes)(file) == b"content"


def test_a_model_that_would_arrive_changed_is_refused():
    class Login(pydantic.BaseModel):
        password: pydantic.SecretStr | None = None
        roles: set[str] | None = None

    for login, message in [(Login(password="p"), "get_secret_value"), (Login(roles={"a"}), r"set at \['roles'\]")]:
        with pytest.raises(Refused, match=message):
            pack(login)


def test_the_cells_of_a_table_fit_numbers():
    @dataclass
    class Reading:
        name: str
        count: int
        level: float
        is_valid: bool

    cells = {"name": "007", "count": "4", "level": "0.5", "is_valid": "true"}
    assert decoded(Reading, cells) == Reading("007", 4, 0.5, True)
    assert decoded(tuple[int, int, str], ["9007199254740993", "4.0", "2030"]) == (2**53 + 1, 4, "2030")
    with pytest.raises(WrongType, match=r"\$.count"):
        decoded(Reading, cells | {"count": "4.5"})
