"""Scale-SWE. Each row names its image, the commands that reset its repository, and a patch or a file of tests."""

import shlex

from envserver import Row
from envserver.tasksets._swe.repositories import (
    ACTIVATE,
    ListedTestsTask,
    ListedTestsTaskset,
    RepositoryConfig,
    test_files,
    test_names,
)

_PYTEST = "python -m pytest -rA -o addopts= --rootdir=. -p no:cacheprovider --continue-on-collection-errors"


class ScaleSWEConfig(RepositoryConfig):
    data: str = "AweAI-Team/Scale-SWE"
    """A Hugging Face data set id, or a file, with Scale-SWE's columns."""


class ScaleSWE(ListedTestsTaskset[ListedTestsTask, ScaleSWEConfig]):
    """Tasks made from merged pull requests of Python projects, scored with pytest."""

    columns = ("instance_id", "image_url", "workdir", "problem_statement", "FAIL_TO_PASS", "PASS_TO_PASS")

    def make_task(self, row: Row) -> ListedTestsTask:
        workdir, script = row.text("workdir"), row.get("f2p_script")
        fail_to_pass, pass_to_pass = test_names(row, "FAIL_TO_PASS"), test_names(row, "PASS_TO_PASS")
        files = test_files(fail_to_pass + pass_to_pass)  # pytest runs nothing if it cannot match one name
        return ListedTestsTask(
            prompt=self.prompt(row, workdir),
            info={"instance_id": row.text("instance_id")},
            sandbox=self.container(row.text("image_url"), workdir),
            prepare=(row.get("pre_commands") or "").strip().removesuffix("\\n"),  # a backslash and an n, in the data
            guarded=files,
            test_patch=row.get("f2p_patch") or "",
            test_files={"test_fail_to_pass.py": script} if script else {},
            test_script=f"{ACTIVATE}\n{_PYTEST} {shlex.join(files)}",
            gold_patch=row.get("patch") or "",
            fail_to_pass=fail_to_pass,
            pass_to_pass=pass_to_pass,
        )
