import pytest

from piecework.arbiter.decision import decide
from piecework.protocol.files import File, FileRef

MP4 = b"\0\0\0\x20ftypisom"


def stored(name, size):
    return File.known(FileRef(size.to_bytes(32), size), name, locate=None)


@pytest.mark.parametrize(
    ("result", "answer", "tolerance", "worker_wins"),
    [
        ({"a": [1, 2.0]}, {"a": [1, 2]}, None, True),
        (0, 3, None, False),
        (True, 1, None, False),
        (10**9, 10**9 + 1, None, False),
        (10**400, 1.0, None, False),
        ("a b", "ab", None, False),
        ("[" * 100_000, "x", None, False),
        (b"\xff", b"\xfe", None, False),
        (MP4 + bytes(1000), MP4 + bytes(1100), None, None),
        (MP4 + bytes(100), MP4 + bytes(1100), None, False),
        (bytes(1100), MP4 + bytes(1100), None, False),
        ({"clip": stored("a.mp4", 1000)}, {"clip": stored("b.MP4", 900)}, None, None),
        (stored("a.mp4", 10), stored("a.mp4", 900), None, False),
        (stored("a.csv", 1000), stored("a.csv", 900), None, False),
        ([0.1 + 0.2], [0.3], None, None),
        ("mean 0.30000000000000004\n", "mean 0.3\n", None, None),
        ("     3\n", "3", None, None),
        ("a\r\nb\r\n", "a\nb", None, None),
        (b'{"a": 1, "b": 2}\n', {"b": 2, "a": 1}, None, None),
        (3, "3\n", None, None),
        (1.0, 1.001, None, False),
        (1.0, 1.001, 0.01, True),
        ("1.0\n", "1.001\n", 0.01, True),
        (1.0, 1.000001, 1e-9, False),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_only_a_real_difference_costs_the_worker(result, answer, tolerance, worker_wins):
    assert decide(result, [answer] * 3, tolerance).worker_wins is worker_wins


def test_a_vote_for_the_creator_needs_a_repeatable_answer():
    assert decide(0, [0]).worker_wins is True
    for answers in ([1], [1, 1]):
        assert decide(0, answers).needs_more and decide(0, answers).worker_wins is None
    assert decide(0, [1, 1, 2]) == decide(0, [1, 0]) == (None, "the arbiter's own answers vary", False)
    assert decide(0, [0.3, 0.1 + 0.2, 0.3]).worker_wins is False
