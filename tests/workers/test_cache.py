"""Building a file or a folder once on a host."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from envserver.workers.cache import build_once


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "envserver"


def contents(cache):
    return [path.name for path in cache.iterdir() if path.suffix != ".lock"]


def test_rivals_build_once_and_all_see_the_whole_result(cache):
    builds = []

    def build(draft):
        builds.append(draft)
        draft.mkdir()
        time.sleep(0.1)
        (draft / "file").write_text("whole")

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(lambda _: (build_once("made", build) / "file").read_text(), range(4))) == {"whole"}
    assert (len(builds), contents(cache)) == (1, ["made"])


def test_a_failed_build_leaves_nothing(cache):
    def failing(draft):
        draft.write_text("half")
        raise OSError("no room")

    with pytest.raises(OSError, match="no room"):
        build_once("made", failing)
    assert contents(cache) == []


def test_the_draft_of_a_killed_worker_is_removed(cache):
    (cache / "made.partial" / "draft").mkdir(parents=True)
    assert build_once("made", lambda draft: draft.write_text("whole")).read_text() == "whole"
    assert contents(cache) == ["made"]


def test_a_build_that_creates_nothing_runs_every_time():
    builds = []
    for _ in range(2):
        assert not build_once("made", builds.append).exists()
    assert len(builds) == 2
