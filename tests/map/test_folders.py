from pathlib import Path

import pytest

FOLDERS = {"file": "in", "output": "out"}


def put(files):
    for path in Path("in").rglob("*"):
        if path.is_file():
            path.unlink()
    for name, content in files.items():
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Path("in", name).write_bytes(content)


def results():
    files = [path.relative_to("out") for path in Path("out").rglob("*") if path.is_file()]
    return {str(path): Path("out", path).read_bytes() for path in files if path.parts[0] != ".piecework"}


def upper(files):
    return {name: content.upper() for name, content in files.items()}


def test_results_have_the_names_of_their_files(desk):
    desk.hand(lambda content: {b"t": "Zoë", b"j": {"n": 1}}.get(content, content)).serve()
    put({"a.bin": b"\xff\0", "deep/er/t.txt": b"t", "j": b"j", "empty": b"", ".DS_Store": b"x", "Thumbs.db": b"x"})
    desk.map(**FOLDERS)
    assert results() == {"a.bin": b"\xff\0", "deep/er/t.txt": "Zoë".encode(), "j": b'{"n":1}\n', "empty": b""}
    desk.has_paid("0.04")


def test_edits_pay_only_for_new_content_and_lose_no_result(desk):
    desk.hand(bytes.upper).serve()
    first, second = {"a": b"one", "b": b"one", "sub/c": b"two"}, {"a": b"new", "b": b"one", "sub": b"three"}
    for files, paid in ((first, "0.03"), (second, "0.05"), (first, "0.05")):
        put({})
        if Path("in/sub").is_dir():
            Path("in/sub").rmdir()
        put(files)
        desk.map(**FOLDERS)
        assert results() == upper(files)
        desk.has_paid(paid)

    Path("out/a").unlink()
    Path("out/b").write_bytes(b"touched up")
    Path("out/d").write_bytes(b"mine")
    Path("in/d").write_bytes(b"four")
    desk.map(**FOLDERS)
    assert results() == {"a": b"ONE", "b": b"touched up", "sub/c": b"TWO", "d": b"FOUR"}
    assert [path.read_bytes() for path in Path("out/.piecework/dropped").glob("*/d")] == [b"mine"]
    desk.has_paid("0.07")


@pytest.mark.parametrize("syncs", [2, 5, 9, 13, 15])
def test_a_kill_does_not_leave_a_result_under_the_wrong_input(desk, syncs):
    desk.hand(bytes.upper).serve()
    first, second, third = {"a": b"one"}, {"a": b"two"}, {"a": b"one", "b": b"three"}
    for files in (first, second):
        put(files)
        desk.map(**FOLDERS)
    put(third)
    assert desk.map_killed_after(syncs, **FOLDERS)
    for files in (second | {"b": b"three"}, third):
        put(files)
        desk.map(**FOLDERS)
        assert results() == upper(files)
    desk.has_paid("0.03")


def test_what_a_folder_is_refused_for(desk):
    put({"a": b"x"})
    assert "Name it with -o" in desk.map(file="in", output=None, expect=2).err
    assert "would mix" in desk.map(file="in", output="in/out", expect=2).err
    Path("out").mkdir()
    Path("out/a").write_text("mine")
    assert "left as it is" in desk.map(**FOLDERS, expect=1).err
    Path("in/link").symlink_to("../out/a")
    assert "in/link is a link" in desk.map(file="in", output="new", expect=1).err
    assert results() == {"a": b"mine"} and not Path("new").exists()
    desk.has_paid(0)
