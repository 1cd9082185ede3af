"""The digest by which a pool tells that a worker would score by other rules."""

import pytest

from envserver.tasksets.gsm8k import GSM8K
from envserver.workers import plugins
from envserver.workers.authoring.taskset import Taskset
from envserver.workers.running import code_digest

TASKSET = """
from envserver import Taskset

class Mine(Taskset):
    def load_tasks(self):
        from {helper} import grade
"""


@pytest.mark.parametrize("is_package", [False, True])
def test_an_edit_to_a_helper_changes_it(tmp_path, monkeypatch, is_package):
    folder = tmp_path / "digested_package"
    folder.mkdir()
    (folder / "mine.py").write_text(TASKSET.format(helper="digested_package.helper" if is_package else "helper"))
    monkeypatch.syspath_prepend(tmp_path)
    cls = plugins.find("taskset", "digested_package.mine" if is_package else str(folder / "mine.py"), Taskset)
    digests = []
    for name, text in [("helper.py", "grade = 1"), ("helper.py", "grade = 2"), ("../trainer.py", "steps = 3")]:
        (folder / name).write_text(text)
        digests.append(code_digest.code_digest([cls]))
    assert digests[0] != digests[1] == digests[2]


def test_it_covers_a_built_in_tasksets_grader():
    assert "_answers" in {path.parent.name for path in code_digest._files_of(GSM8K.__module__)}
