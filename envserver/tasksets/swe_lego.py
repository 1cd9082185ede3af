"""SWE-Lego's real issues. Each row names its image and its test command."""

from pydantic import Field

from envserver import Row
from envserver.tasksets._swe.repositories import (
    ACTIVATE,
    ListedTestsTask,
    ListedTestsTaskset,
    RepositoryConfig,
    test_files,
    test_names,
)

_WORKDIR = "/testbed"


class SWELegoConfig(RepositoryConfig):
    data: str = "PrimeIntellect/SWE-Lego-Real-Data"
    """A Hugging Face data set id, or a file, with SWE-Lego's columns."""
    split: list[str] = Field(["resolved"], min_length=1)
    """The hub data set's splits, joined in this order."""


class SWELego(ListedTestsTaskset[ListedTestsTask, SWELegoConfig]):
    """Thousands of real issues of Python projects, scored on the tests that came with each fix."""

    columns = (
        "instance_id",
        "image_name",
        "problem_statement",
        "test_patch",
        "test_cmd",
        "FAIL_TO_PASS",
        "PASS_TO_PASS",
    )

    def make_task(self, row: Row) -> ListedTestsTask:
        fail_to_pass, pass_to_pass = test_names(row, "FAIL_TO_PASS"), test_names(row, "PASS_TO_PASS")
        return ListedTestsTask(
            prompt=self.prompt(row, _WORKDIR),
            info={"instance_id": row.text("instance_id")},
            sandbox=self.container(row.text("image_name"), _WORKDIR),
            guarded=test_files(fail_to_pass + pass_to_pass),
            test_patch=row["test_patch"] or "",
            test_script=f"{ACTIVATE}\n{row.text('test_cmd')}",
            gold_patch=row.get("patch") or "",
            fail_to_pass=fail_to_pass,
            pass_to_pass=pass_to_pass,
        )
