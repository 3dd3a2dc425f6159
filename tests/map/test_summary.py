"""What `piecework map` says of its checks, and which options of checking go together."""

from piecework.client.map.checking import CheckReport
from piecework.protocol.queries import ListRuns
from piecework.protocol.units import Token
from tests.client.scene import Raw
from tests.map.desk import write_rows


def test_a_tolerance_is_refused_where_no_results_are_compared(desk):
    write_rows(["a"])
    for options in (["--no-verify"], ["--verify", "0"], ["--check", "true"]):
        assert "--tolerance" in desk.map("--dry-run", "--tolerance", "0.1", *options, expect=2).err
    desk.map("--dry-run", "--tolerance", "0.1", "--seats", "1", pay=("--price", "0.1"), expect=2)
    desk.map("--dry-run", "--tolerance", "0.1", pay=("--price", "0.1"))
    desk.map("--dry-run", "--tolerance", "0.1", "--verify", "0.5")


def test_the_summary_says_how_many_results_a_check_program_passed(desk):
    desk.hand().serve()
    write_rows(["a", "b", "c"])
    said = desk.map("--check", "grep -q A", expect=1).err
    assert "1 of 3 results passed your check.\nThe first failure" in said
    assert "Still in the market: 2 jobs, holding 0.004 CR of rent.\nDisputed: 2." in said


def test_a_start_with_nothing_to_do_says_nothing_of_checks(desk):
    desk.hand().serve()
    write_rows(["a"])
    assert "0 of 1 results were confirmed by a check." in desk.map("--no-verify").err
    assert desk.map().err.endswith("1 of 1 row done. This run spent 0 CR.\n")


def test_checks_of_results_that_were_never_taken_are_not_counted_as_none_of_none():
    summary = CheckReport(bought=1, cost=1).summary(Token(symbol="CR", decimals=2))
    assert summary == "The run took no result. It had ordered checks for 0.01 CR."


def test_running_a_finished_file_again_adds_no_run(desk):
    desk.hand().serve()
    write_rows(["a"])
    for _ in range(2):
        desk.map()
    (run,) = desk.market.read(ListRuns(desk.market.address)).runs
    assert (run.done, run.total) == (1, 1)


def test_all_starts_with_one_output_are_one_run_in_which_an_unreadable_result_has_failed(desk):
    desk.hand(lambda row: Raw(bytes(16) + b"j{") if row == "b" else row).serve()
    for rows, output, code in ((["a"], "out.jsonl", 0), (["a", "b"], "out.jsonl", 1), (["a"], "other.jsonl", 0)):
        write_rows(rows)
        desk.map(output=output, expect=code)
    runs = desk.market.read(ListRuns(desk.market.address)).runs
    assert [(run.total, run.failed) for run in runs] == [(1, 0), (2, 1)]


def test_an_auction_that_failed_is_no_result(desk):
    write_rows(["a"])
    assert "of 1 results" not in desk.map("--bidding", "0.1s", pay=("--price", "0.01"), expect=1).err
