"""Write a Python program, which is run on hidden tests."""

import ast
import builtins
import json
import re
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic import Field

from envserver import Row, tasks_from_rows
from envserver.tasksets._code.grading import (
    ASK_FOR_A_BLOCK,
    ProgramConfig,
    ProgramTask,
    ProgramTaskset,
    Test,
    json_arguments,
    json_column,
)
from envserver.tasksets._code.imports import CONTEST_IMPORTS
from envserver.tasksets._shared.layouts import read_question


class CodeTask(ProgramTask):
    tests: list[Test] = Field(min_length=1)
    solution: str | None = None


class CodeConfig(ProgramConfig):
    data: str = "openai/openai_humaneval"
    """A Hugging Face data set id, or a file, with the columns of HumanEval, MBPP, NeMo Gym or APPS."""
    split: list[str] = Field(["test"], min_length=1)
    """The hub data set's splits, joined in this order."""
    instruction: str = ASK_FOR_A_BLOCK
    """Added after every problem that is not already a conversation."""


class Code(ProgramTaskset[CodeTask, CodeConfig]):
    """Write a Python program, which must pass every hidden test in a sandbox."""

    def load_tasks(self) -> Sequence[CodeTask]:
        return tasks_from_rows(self.config, self._task, columns=())

    def tests(self, task: CodeTask) -> Sequence[Test]:
        return task.tests

    def gold_reply(self, task: CodeTask) -> str:
        if task.solution is None:
            raise NotImplementedError
        return f"<think></think>\n````python\n{task.solution}\n````"

    def shortcuts(self, task: CodeTask) -> dict[str, None]:
        return {"many answers at once": None}  # the other tasks' programs are no guesses at this one's function

    def _task(self, row: Row) -> CodeTask:
        if "entry_point" in row:
            return self._checked_function(row)
        if "test_list" in row and not ("tests" in row or "input_output" in row):
            return self._asserted_function(row)
        if "verifier_metadata" in row:
            prompt = read_question(row, "responses_create_params.input")[0]
            cases = _entry(_json(row, "verifier_metadata"), "unit_tests")
        else:
            prompt = self._prompt(row.text(_column(row, "prompt", "question", "problem")), row.get("starter_code"))
            cases = _json(row, _column(row, "tests", "input_output"))
        tests = _tests(cases)
        if cases.get("fn_name") and "input_output" in row:
            tests = _with_unwrapped(tests)
        return CodeTask(
            prompt=prompt,
            system_prompt=self.config.system_prompt,
            tests=tests,
            function=cases.get("fn_name") or None,
            preamble=CONTEST_IMPORTS if cases.get("fn_name") else "",
            solution=_solution(row),
        )

    def _checked_function(self, row: Row) -> CodeTask:
        stub, check, body = row.text("prompt"), row.text("test"), row.get("canonical_solution")
        _check_runnable("prompt", stub)
        _check_runnable("test", check)
        if "def check(" not in check:
            raise ValueError("column 'test' does not define check(candidate)")
        return CodeTask(
            prompt=self._prompt("Complete this Python function.", stub),
            system_prompt=self.config.system_prompt,
            info={"task_id": row["task_id"]} if "task_id" in row else {},
            tests=[Test("check", check)],
            function=row.text("entry_point"),
            preamble=stub,
            solution=f"{stub}\n{body}" if body else None,
        )

    def _asserted_function(self, row: Row) -> CodeTask:
        """Read a row of MBPP. The prompt shows one test, for the function's name, so the others stay hidden."""
        asserts, solution = _json(row, "test_list"), row.get("code") or None
        if not (asserts and isinstance(asserts, list)):
            raise ValueError("column 'test_list' is not a list of assertions")
        imports = _json(row, "test_imports") if row.get("test_imports") else []
        tests = "\n".join([*imports, row.get("test_setup_code") or "", *asserts]).replace("\r\n", "\n")
        _check_runnable("test_list", tests)
        function, modules = _names_needed(tests, solution or "")
        body = textwrap.indent("\n".join([f"{function} = _candidate", tests]), "    ")  # the function may be `check`
        check = "".join(f"import {module}\n" for module in modules) + f"def check(_candidate):\n{body}"
        problem = f"{row.text(_column(row, 'text', 'prompt'))}\n\nIt must pass tests such as this one:"
        return CodeTask(
            prompt=self._prompt(problem, asserts[0]),
            system_prompt=self.config.system_prompt,
            info={"task_id": row["task_id"]} if "task_id" in row else {},
            tests=[Test("check", check)],
            function=function,
            solution=solution,
        )

    def _prompt(self, problem: str, starter: str | None) -> str:
        parts = (problem, f"```python\n{starter.strip()}\n```" if starter else "", self.config.instruction)
        return "\n\n".join(filter(None, parts))


def _check_runnable(column: str, source: str) -> None:
    """Reject a task whose tests cannot run, since every program would score 0."""
    try:
        nodes = list(ast.walk(ast.parse(source, column)))
    except SyntaxError as error:
        raise ValueError(f"column {column!r} is not Python: {error}") from None
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module or "." for node in nodes if isinstance(node, ast.ImportFrom)]
    for module in modules:
        if module.partition(".")[0] not in sys.stdlib_module_names:
            raise ValueError(f"column {column!r} imports {module}, and tests run with the standard library alone")


def _names_needed(tests: str, solution: str) -> tuple[str, list[str]]:
    """Return the one function that assertions test, and the modules that they use without importing them."""
    nodes = list(ast.walk(ast.parse(tests)))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    bound = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    bound |= {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    bound |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    free = {node.id for node in names} - bound
    defined = set(re.findall(r"(?m)^(?:def|class) +(\w+)", solution))
    owners = {node.value.id for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)}
    modules = free & owners & sys.stdlib_module_names
    needed = sorted(name for name in free - modules if name in defined or not hasattr(builtins, name))
    if len(needed) != 1:
        raise ValueError(
            f"the tests must use one function of the program's, and they use: {', '.join(needed) or 'none'}"
        )
    return needed[0], sorted(modules)


def _with_unwrapped(tests: list[Test]) -> list[Test]:
    """Also accept an expected value without the list around it, as APPS's own grader does.

    Many of APPS's problems put each returned value in a list, and nothing says which.
    """
    outputs = [json.loads(test.output) for test in tests]
    if not all(isinstance(output, list) and len(output) == 1 for output in outputs):
        return tests
    return [replace(test, unwrapped=json.dumps(output[0])) for test, output in zip(tests, outputs, strict=True)]


def _tests(cases: Any) -> list[Test]:
    inputs, outputs = _entry(cases, "inputs"), _entry(cases, "outputs")
    if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs) > 0):
        raise ValueError("the tests need as many 'inputs' as 'outputs', and at least one")
    make = _call_test if cases.get("fn_name") else _stdin_test
    return [make(given, wanted) for given, wanted in zip(inputs, outputs, strict=True)]


def _stdin_test(given: Any, wanted: Any) -> Test:
    def text(value: Any) -> str:
        return "\n".join(map(str, value)) if isinstance(value, list) else str(value)

    return Test("stdin", text(given), text(wanted))


def _call_test(given: Any, wanted: Any) -> Test:
    if isinstance(given, list):
        return Test("call", json.dumps(given), json.dumps(wanted))
    try:
        json.loads(f"[{json_arguments(given)},{wanted}]")
    except (json.JSONDecodeError, AttributeError):
        raise ValueError("a call's input is a list of arguments, or it and its output are lines of JSON") from None
    return Test("call", json_arguments(given), str(wanted))


def _solution(row: Row) -> str | None:
    several = _json(row, "solutions") if row.get("solutions") else None
    return row.get("solution") or (several[0] if several else None)


def _column(row: Row, *names: str) -> str:
    for name in names:
        if name in row:
            return name
    raise ValueError(f"there is no column {' or '.join(map(repr, names))}; the columns are: {', '.join(row)}")


def _json(row: Row, column: str) -> Any:
    return json_column(row, _column(row, column))


def _entry(value: Any, key: str) -> Any:
    if not isinstance(value, dict) or key not in value:
        raise ValueError(f"expected a JSON object with {key!r}, and found {str(value)[:60]!r}")
    return value[key]
