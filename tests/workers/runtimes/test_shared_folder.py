import pytest

from envserver.workers.runtimes.shared_folder import build_once


def writing(text):
    return lambda draft: (draft / "file").write_text(text)


def contents(root):
    return {str(path.relative_to(root)): path.is_file() and path.read_text() for path in root.rglob("*")}


def test_the_first_to_finish_is_kept(tmp_path):
    def overtaken(draft):
        writing("slow")(draft)
        build_once(tmp_path / "made", writing("quick"))

    build_once(tmp_path / "made", overtaken)
    build_once(tmp_path / "made", lambda draft: pytest.fail("built again"))
    assert contents(tmp_path) == {"made": False, "made/file": "quick"}


def test_a_failed_build_leaves_nothing(tmp_path):
    def failing(draft):
        writing("half")(draft)
        raise OSError("no room")

    with pytest.raises(OSError, match="no room"):
        build_once(tmp_path / "made", failing)
    assert contents(tmp_path) == {}
