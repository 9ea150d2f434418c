"""Compiled code runs with no writable folder, survives a damaged cache, and loads none that others could write."""

import os
import runpy

import numba
import pytest
from numba.core.event import install_recorder

SOURCE = "from earwitness.runtime.compiled import compiled\n@compiled\ndef double(x):\n    return 2 * x\n"


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Return a function that loads a module afresh, checks its result, and says whether Numba had to compile it."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    (tmp_path / "loops.py").write_text(SOURCE)

    def run(expected=42):
        with install_recorder("numba:compile") as events:
            assert runpy.run_path(str(tmp_path / "loops.py"))["double"](21) == expected
        return bool(events.buffer)

    return run


@pytest.mark.parametrize("blocked", range(4))
def test_code_is_cached_in_the_first_possible_place_and_runs_with_none(compiles, tmp_path, blocked):
    places = ["__pycache__", "home", "tmp"]
    for name in places[:blocked]:
        (tmp_path / name).touch()  # not even root can make a folder here
    assert [compiles(), compiles()] == [True, blocked == 3]
    assert [path.relative_to(tmp_path).parts[0] for path in tmp_path.rglob("*.code")] == places[blocked : blocked + 1]


def test_damaged_or_outdated_code_is_replaced(compiles, tmp_path):
    compiles()
    (path,) = tmp_path.rglob("*.code")
    content = path.read_bytes()
    for damaged in (b"", content[:500], content[:500] + bytes(500) + content[1000:]):
        path.write_bytes(damaged)
        assert [compiles(), compiles()] == [True, False]
    (tmp_path / "loops.py").write_text(SOURCE.replace("2 *", "3 *"))
    assert compiles(expected=63)


@pytest.mark.parametrize("change", ["folder", "file", "owner"])
def test_code_that_another_user_could_have_written_is_not_loaded(compiles, tmp_path, change):
    if change == "owner" and os.geteuid():
        pytest.skip("only root can give a file away")
    compiles()
    (path,) = tmp_path.rglob("*.code")
    if change == "owner":
        os.chown(path, 12345, -1)
    else:
        (path.parent if change == "folder" else path).chmod(0o777)
    assert [compiles(), compiles()] == [True, False]
