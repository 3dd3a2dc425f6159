"""A value arrives as it was sent, or is refused before money moves."""

import dataclasses
import datetime
import enum
import uuid
from collections import Counter, defaultdict
from decimal import Decimal
from pathlib import Path

import msgspec
import numpy
import pytest

import piecework
from piecework.protocol.attachments import pack, unpack


@dataclasses.dataclass
class Point:
    x: object


class Record(msgspec.Struct):
    x: object


class Metres(float):
    def __float__(self):
        return 0.0


class Colour(enum.Enum):
    RED = "red"


@pytest.mark.parametrize("sort_keys", [False, True])
@pytest.mark.parametrize(
    ("sent", "arrives"),
    [
        ({"big": 10**40, "zero": -0.0, "none": None}, {"big": 10**40, "zero": -0.0, "none": None}),
        ((1, (2, 3)), [1, [2, 3]]),
        ({"b": b"abc", "a": (Point(bytearray(1)), memoryview(b""))}, {"b": b"abc", "a": [{"x": b"\0"}, b""]}),
        ({"at": datetime.datetime(2030, 1, 31, 9, tzinfo=datetime.UTC)}, {"at": "2030-01-31T09:00:00Z"}),
        ([datetime.date(2030, 1, 31), Decimal("1.10")], ["2030-01-31", "1.10"]),
        (uuid.UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        ([Point(1), Record(2), Colour.RED, Counter("aa")], [{"x": 1}, {"x": 2}, "red", {"a": 2}]),
        ({"mean": numpy.mean([1, 2]), "length": Metres(2.5)}, {"mean": 1.5, "length": 2.5}),
        ([numpy.int64(2**62), numpy.float32(0.5), numpy.True_, numpy.str_("a")], [2**62, 0.5, True, "a"]),
    ],
)
def test_what_arrives(sent, arrives, sort_keys):
    found = unpack(pack(sent, sort_keys=sort_keys))
    assert found == arrives
    assert sort_keys or repr(found) == repr(arrives)


@pytest.mark.parametrize(
    ("sent", "message"),
    [
        ([b"", Point({2})], r"set at \[1\]\['x'\]"),
        ({1: "a", "1": "b"}, "the key 1 would arrive as text"),
        (defaultdict(list, {datetime.date(2030, 1, 1): []}), "the key datetime.date"),
        ({"tags": {"red", "green"}}, r"set at \['tags'\] .* sorted"),
        (Record(frozenset()), r"set at \['x'\]"),
        ([float("nan")], "JSON has no nan"),
        ((numpy.float32("inf"),), "JSON has no inf"),
        (numpy.array([{}]), r"not '\|O'. Send its \.tolist"),
        (numpy.ma.masked_array([1], [True]), "without its mask"),
        ([Path("in.mp4")], r"piecework\.File"),
        ([numpy.datetime64(1, "ns")], "no datetime64"),
        ("\ud800", "surrogates"),
    ],
)
def test_what_would_arrive_changed_is_refused(sent, message):
    with pytest.raises(piecework.Refused, match=message):
        pack(sent)


def test_a_refused_value_moves_no_money(plain):
    for call in (
        lambda: plain.post({"b": {b"abc"}}, reward=1),
        lambda: plain.auction({1: "a", "1": "b"}, price=1),
        lambda: list(plain.map([{"tags": {"red", "green", "blue"}}], reward=1, name="n")),
    ):
        with pytest.raises(piecework.Refused, match="would arrive"):
            call()
    assert plain.spent() == 0


@pytest.mark.parametrize("name", [None, "n"])
def test_a_source_may_use_one_object_again_and_again(remote, name):
    def rows():
        row = {"z": 0, "inner": []}
        for row["z"] in range(10):
            row["inner"].append((1,) * (row["z"] % 2))
            yield row

    remote.hand().serve(lambda row: row["z"] + len(row["inner"]))
    jobs = list(remote.map(rows(), reward=1, name=name, check=lambda row, sum: sum == row["z"] + len(row["inner"])))
    assert [(job.state, job.payload["z"], len(job.payload["inner"])) for job in jobs] == [
        ("completed", n, n + 1) for n in range(10)
    ]
    assert list(jobs[0].payload) == ["z", "inner"]


def test_a_handle_keeps_the_payload_as_it_was_sent(plain):
    row, point = {"n": [1]}, Point((1, 2))
    job, task = plain.post(row, reward=1), plain.auction(point, price=1)
    row["n"].append(2)
    point.x = None
    assert (job.payload, task.payload) == ({"n": [1]}, Point((1, 2)))
