"""Files, bytes and arrays inside a value, and what a stranger can write in their header."""

import hashlib
import json
import os
import pickle
import random
import sys
import time

import msgspec
import numpy
import pytest

from piecework import File, Refused
from piecework.protocol import attachments, files
from piecework.protocol.attachments import BadAttachment, FileRef, WouldBlock, files_of, pack, pack_with_copy, unpack

HASH = "ab" * 32
LARGE = 9 << 20


@pytest.fixture
def video(tmp_path):
    (path := tmp_path / "in.mp4").write_bytes(b"frames")
    return path


def arrives(value, folder=None):
    packed = pack(value, spill_to=folder)
    assert set(files_of(packed)) == set(getattr(packed, "sources", ()))
    return unpack(bytes(packed), attachments.digest(packed), lambda ref, name: packed.sources[ref])


def with_header(header, inline=b""):
    return bytes(16) + b"p" + (header if isinstance(header, bytes) else json.dumps(header).encode()) + b"\n" + inline


def file_part(**changes):
    return {"type": "file", "path": [], "size": 1, "name": "a", "sha256": HASH} | changes


def array_part(dtype, shape, size):
    return {"type": "array", "path": [], "size": size, "dtype": dtype, "shape": shape}


def test_a_file_arrives_with_its_name_and_content(video, tmp_path):
    class Order(msgspec.Struct, rename="upper"):
        clips: tuple

    found = arrives(Order((File(video), File(video, "other.mp4"))))["CLIPS"]
    assert [(file.name, file.size) for file in found] == [("in.mp4", 6), ("other.mp4", 6)]
    assert found[0] == found[1] == File(video) == pickle.loads(pickle.dumps(found[0]))
    assert files_of(pack(found)) == [FileRef(hashlib.sha256(b"frames").digest(), 6)]
    assert found[1].save(tmp_path / "copy").read_bytes() == b"frames"
    with pytest.raises(IsADirectoryError):
        found[1].save(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["copy", "in.mp4"]


def test_the_copy_of_a_payload_keeps_the_hash_that_was_sent(video):
    packed, sent = pack_with_copy({"video": File(video)})
    video.write_bytes(b"FRAMES")
    assert files_of(pack(sent)) == files_of(packed) != files_of(pack(File(video)))


def test_a_file_that_arrived_and_was_changed_in_place_is_sent_as_it_is_now(video):
    with open(file := arrives(File(video)), "ab") as content:  # noqa: PTH123
        content.write(b" and more")
    assert arrives(file).size == 15


def test_a_file_in_many_payloads_is_hashed_once(video):
    time.sleep(0.06)
    before = files._hash_once.cache_info().misses
    for number in range(100):
        pack([number, File(video)])
    assert files._hash_once.cache_info().misses == before + 1


def test_a_file_that_cannot_be_sent_is_refused(video, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path, message in [("gone", "No such file"), ("", "not a regular file"), ("pipe", "not a regular file")]:
        with pytest.raises(Refused, match=message):
            pack(File(tmp_path / path))
    with pytest.raises(Refused, match="1,000 files"):
        pack([File(video)] * 1001)
    with pytest.raises(Refused, match="cannot name a file"):
        File(video, "../up")
    assert File(tmp_path / "a\x1b\\b").name == "a__b"


def test_an_event_loop_is_told_what_would_hold_it_up(video, tmp_path):
    for slow in ({"file": File(video)}, bytes(LARGE)):
        with pytest.raises(WouldBlock):
            pack(slow, spill_to=tmp_path, may_block=False)
    assert unpack(pack([b"quick"], may_block=False)) == [b"quick"]


@pytest.mark.parametrize(
    "array",
    [
        numpy.array([[0.1, numpy.nan], [-0.0, numpy.inf]], "float32").T,
        numpy.arange(9, dtype=">i8")[::2],
        numpy.zeros((0, 384), "float16"),
        numpy.array([True, False]),
        numpy.array(["é", "word"]),
        numpy.array(["2030-01-31"], "datetime64[D]"),
        numpy.array([1j]),
    ],
)
def test_an_array_arrives_exactly(array):
    for found in (arrives(array), arrives({"inner": [array]})["inner"][0]):
        assert (found.dtype, found.shape, found.tobytes()) == (array.dtype, array.shape, array.tobytes())
        assert found.flags.writeable


def test_an_array_can_be_compared_and_passed_on_without_numpy(monkeypatch):
    packed = pack(numpy.arange(3), b"s" * 16)
    monkeypatch.setitem(sys.modules, "numpy", None)
    assert unpack(packed) == unpack(packed)
    assert "install numpy" in repr(unpack(packed))
    assert pack(unpack(packed), b"s" * 16) == packed


def test_a_large_value_moves_to_a_file(video, tmp_path):
    for value in ("é" * LARGE, bytes(LARGE), {"a": "x" * LARGE}, {"b": bytes(LARGE), "file": File(video)}):
        assert len(pack(value, spill_to=tmp_path)) < 400
        assert arrives(value, tmp_path) == value
        with pytest.raises(Refused, match="8 MiB"):
            pack(value)


@pytest.mark.parametrize(
    "attachment",
    [
        bytes(16) + b"p{}",
        with_header(b"\xff"),
        with_header(b'{"value":' + b"[" * 100_000 + b"]" * 100_000 + b"}"),
        with_header({"\x1b[2J" * 1000: 1}),
        with_header({}, b"left over"),
        *[with_header({"parts": [file_part(name=name)]}) for name in ("../a", "/etc/a", "..", "", "a\0", "a" * 256)],
        *[with_header({"parts": [file_part(sha256=hash)]}) for hash in ("../" * 21 + "a", HASH + "\n", HASH.upper())],
        *[with_header({"parts": [file_part(size=size)]}) for size in (-1, 2**64, 1.5)],
        with_header({"parts": [file_part(path=[-1])]}),
        with_header({"parts": [file_part()] * 1001}),
        with_header({"parts": [{"type": "bytes", "path": [], "size": 2**50}]}),
        with_header({"parts": [array_part("|O", [1], 8)]}, bytes(8)),
        with_header({"parts": [array_part("<f8", [2**40], 8)]}, bytes(8)),
        with_header({"parts": [array_part("<f8", [2**40, 0], 0)]}),
        with_header({"parts": [array_part("<U0", [2**40], 0)]}),
        with_header({"parts": [array_part("<f8", [2**52] * 10_000, 0)]}),
        with_header({"stored": {"type": "json", "size": 2**30, "sha256": HASH}}),
        with_header({"value": 1, "stored": {"type": "json", "size": 1, "sha256": HASH}}),
    ],
    ids=lambda attachment: repr(attachment[17:60]),
)
def test_a_bad_header_is_refused_in_few_plain_words(attachment):
    with pytest.raises(Refused) as refusal:
        files_of(attachment)
    assert len(str(refusal.value)) < 300
    assert str(refusal.value).isprintable()
    with pytest.raises(BadAttachment):
        unpack(attachment)


@pytest.mark.parametrize(
    ("header", "inline"),
    [
        ({"value": [None], "parts": [file_part(path=[1])]}, b""),
        ({"value": {"a": None}, "parts": [file_part(path=[0])]}, b""),
        ({"value": "text", "parts": [file_part(path=[0])]}, b""),
        ({"value": 1, "parts": [file_part()]}, b""),
        ({"parts": [file_part(), file_part()]}, b""),
        ({"parts": [array_part("<U1", [1], 4)]}, b"\xff" * 4),
        ({"parts": [array_part("|b1", [1], 1)]}, b"\x02"),
    ],
)
def test_parts_that_do_not_fit_their_value_are_unreadable(header, inline):
    with pytest.raises(BadAttachment):
        unpack(with_header(header, inline))


@pytest.mark.parametrize(
    ("type", "content"),
    [
        ("json", b"[" * 100_000),
        ("text", b"\xff"),
        ("parts", with_header({"stored": {"type": "parts", "size": 1, "sha256": HASH}})[17:]),
    ],
    ids=["deep", "not text", "endless"],
)
def test_a_bad_stored_value_is_unreadable(type, content, video):
    video.write_bytes(content)
    with pytest.raises(BadAttachment):
        unpack(with_header({"stored": {"type": type, "size": len(content), "sha256": HASH}}), None, lambda *_: video)


def test_no_damage_raises_anything_else(video):
    chance, read = random.Random(1), 0
    whole = pack({"a": [b"12", numpy.array(["x"]), numpy.ones((1, 2))], "f": File(video)})
    for _ in range(5000):
        damaged = bytearray(whole)
        at = chance.randrange(17, len(whole))
        damaged[at : at + chance.randrange(3)] = chance.choices(b'0189-|<>[]{}",:\\\nUOSbe\xff', k=chance.randrange(3))
        try:
            unpack(bytes(damaged))
            read += bool(files_of(bytes(damaged)))
        except BadAttachment:
            pass
    assert 0 < read < 5000
