import pytest

from piecework import Refused
from piecework.client.agreement import close_enough, equal


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        (True, 1, False),
        ([{"a": False}], [{"a": 0}], False),
        ({"a": 1, "b": [True]}, {"b": [True], "a": 1.0}, True),
        ("1", "1\n", False),
    ],
)
def test_equal_tells_truth_values_from_numbers(one, other, same):
    assert equal(one, other) is equal(other, one) is same


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        (1000.0, 1000.9, True),
        (1000, 1002, False),
        (0, 0.0009, True),
        (0, 0.002, False),
        ({"v": [1.0, 2.0], "name": "x"}, {"v": [1.0001, 2], "name": "x"}, True),
        ({"v": [1.0], "name": "x"}, {"v": [1.0], "name": "y"}, False),
        ([1.0], [1.0, 1.0], False),
        ({"a": 1}, {"a": 1, "b": None}, False),
        ("  0.50001\n", "5e-1", True),
        ("0.5 m", "0.50001 m", False),
        ("1", 1, False),
        (True, 1, False),
        ("1e999", "2e999", False),
        ("nan", "nan", True),
        (10**400, 1.0, False),
        ("9" * 5000, "8" * 5000, False),
        (b"1.0", b"1.00001", False),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_close_enough_lets_only_numbers_differ(one, other, same):
    assert close_enough(0.001)(one, other) is close_enough(0.001)(other, one) is same


def test_no_tolerance_tells_large_whole_numbers_apart():
    assert not close_enough(0)(2**60, 2**60 + 1)
    assert close_enough(0)("1.50", "1.5\n")


@pytest.mark.parametrize("tolerance", [-0.1, 1, float("nan")])
def test_a_tolerance_that_means_nothing_is_refused(tolerance):
    with pytest.raises(Refused, match="a tolerance is"):
        close_enough(tolerance)
