"""Exit codes, durations, and output in which text stays text."""

import json
import subprocess
import sys
from datetime import timedelta

import pytest

from piecework.cli.app import run
from piecework.cli.common import parse_duration
from piecework.cli.output import json_text, print_table, safe
from piecework.local.home import key_path, load_key


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("5m", 300), ("2h", 7200), ("1.5h", 5400), ("1h30m", 5400), ("7d", 604800), ("5ms", 0.005), ("0", 0)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == timedelta(seconds=seconds)


@pytest.mark.parametrize("text", ["", "5", "m", "-5s", "5x", "5s5", "1e3s", "0.5ms", "999999999999d", "infs"])
def test_what_is_no_duration(text):
    with pytest.raises(ValueError, match="duration"):
        parse_duration(text)


@pytest.mark.parametrize("character", ["\x1b", "\r", "\x07", "\x9b", "\u202e", "\u2028", "\x00", "\udcff", "\u200b"])
def test_no_control_character_reaches_the_terminal(character, capsys):
    text = f"[bold]a{character}é{{0}}"
    print_table(("cell",), [(text,)])
    for shown in (safe(text), safe(text, lines=True), json_text(text), capsys.readouterr().out):
        assert character not in shown
        assert "[bold]a\\" in shown
        assert "é{0}" in shown
    assert json.loads(json_text(text)) == text


@pytest.mark.parametrize(
    "arguments",
    [
        "nonsense",
        "post echo",
        "post echo --reward 1 --timeout 5",
        "post echo text --reward 1 --file other",
        "auction echo --price 1 --rounds 2",
        "job show 0",
        f"job show {2**70}",
        "job list --state lost",
        "job list --kind a,b",
        "post a,b --reward 1",
        "queue show a,b",
        "statement --since yesterday",
        "statement --csv --json",
        "statement --since 2030-01-02 --until 2030-01-01",
        "transaction abc",
        "grant key --can post,transfer",
        "grant key --can post --per 1d",
        "kind publish wc",
        "kind publish wc --link javascript:alert(1)",
        "queue create open --anyone-posts",
        "serve --advertise example.com",
    ],
)
def test_a_usage_error_exits_2(arguments, capsys):
    assert run(arguments.split()) == 2
    out, err = capsys.readouterr()
    assert out == ""
    assert err.startswith("error: ")


def test_keys(capsys):
    assert run(["keygen", "carol"]) == 0
    address = capsys.readouterr().out.strip()
    assert key_path("carol").stat().st_mode & 0o777 == 0o600
    assert run(["keygen", "carol"]) == run(["keygen", "../up"]) == 1
    assert load_key("carol").address == address

    assert run(["keys", "carol"]) == 0
    assert capsys.readouterr().out == f"{address}\n"
    key_path("broken").write_text("[]")
    assert run(["keys", "--json"]) == 1
    out, err = capsys.readouterr()
    assert [key["address"] for key in json.loads(out)] == [address]
    assert "broken.json is not a key file" in err


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["--help"], {"asyncio", "msgspec", "nacl", "aiohttp", "markdown_it"}),
        (["balance"], {"rich", "aiohttp.web", "sqlite3", "uvloop", "tenacity", "piecework.engine"}),
    ],
)
def test_start_up_loads_only_what_it_needs(cli, arguments, unwanted):
    script = f"import sys; from piecework.cli.app import run; assert run({arguments}) == 0; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    loaded = set(done.stdout.splitlines()[-1].split())
    assert "cyclopts" in loaded
    assert not loaded & unwanted
