import asyncio
import functools
import json
import subprocess
import sys
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, Field

from envserver import ConfigError, Harness, Image, Rollout, Task, Toolset
from envserver.workers.errors import SandboxError
from tests.support.engine import StandIn
from tests.support.rollouts import name_of, worker
from tests.support.tools import in_turn, play, results, taskset


class Point(BaseModel):
    x: int


class Kit(Toolset):
    def search(
        self,
        rollout: Rollout,
        query: str,
        limit: Annotated[int, Field(le=9)] = 3,
        schema: Literal["a", "b"] = "a",
        near: Point | None = None,
    ):
        """Finds things.

        Slowly.

        Args:
            query: What to find.
        """
        return {"query": query, "limit": limit, "x": near and near.x}

    @staticmethod
    def halve(number: float):
        """Halves."""
        return number / 2

    def fail(self, how: str):
        """Raises."""
        errors = {"value": ValueError("no good"), "exit": SystemExit(3), "sandbox": SandboxError("it is gone")}
        raise (errors | {"late": TimeoutError("its own"), "stop": StopIteration()})[how]

    async def cancel(self):
        """Awaits something that was cancelled."""
        raise asyncio.CancelledError

    async def shout(self, length: int):
        """Says a lot."""
        return "A" + "." * length + "Z\ud800"

    async def draw(self, size: int):
        """Draws."""
        return ["A picture.", Image(b"x" * size)]

    def _secret(self):
        return "hidden"


KIT = taskset(toolsets=(Kit,))


async def test_a_schema_comes_from_the_signature_and_the_docstring():
    output = await play(KIT, [("search", {"query": "é", "near": {"x": "4"}}), ("halve", {"number": 3})])
    tools = [tool["function"] for tool in output.oai_tools]
    assert [tool["name"] for tool in tools] == ["search", "halve", "fail", "cancel", "shout", "draw"]
    assert tools[0]["description"] == "Finds things.\n\nSlowly."
    properties = tools[0]["parameters"]["properties"]
    assert list(properties) == ["query", "limit", "schema", "near"]
    assert properties["query"] == {"type": "string", "description": "What to find."}
    assert properties["limit"] == {"type": "integer", "default": 3, "maximum": 9}
    assert tools[0]["parameters"]["required"] == ["query"]
    assert [json.loads(text) for text in results(output)] == [{"query": "é", "limit": 3, "x": 4}, 1.5]


async def test_the_models_mistakes_come_back_as_text_and_are_scored():
    expected = [
        (("search", {}), "bad arguments for search: query: Field required"),
        (("search", {"query": "q", "limit": 10}), "limit: Input should be less than or equal to 9"),
        (("search", {"query": "q", "rollout": 1}), "rollout: Extra inputs are not permitted"),
        (("halve", {"number": "nan"}), "finite number"),
        (("serach", {}), "unknown tool 'serach'; did you mean 'search'?"),
        (("_secret", {}), "unknown tool"),
        (("setup", {}), "unknown tool"),
        (("fail", {"how": "value"}), "ValueError: no good"),
        (("fail", {"how": "exit"}), "SystemExit: 3"),
        (("fail", {"how": "late"}), "TimeoutError: its own"),
        (("fail", {"how": "stop"}), "StopIteration"),
        (("cancel", {}), "CancelledError"),
    ]
    output = await play(KIT, [call for call, _ in expected])
    assert output.reward == 1
    for text, (_, reason) in zip(results(output), expected, strict=True):
        assert text.startswith("Error: ")
        assert reason in text


async def test_an_argument_that_crashes_its_validator_is_the_models_mistake():
    class Atlas(Toolset):
        def visit(self, city: Annotated[str, AfterValidator(lambda name: {"paris": "Paris"}[name])]):
            """Visits."""
            return city

    output = await play(taskset(toolsets=(Atlas,)), [("visit", {"city": "atlantis"}), ("visit", {"city": "paris"})])
    assert (output.errors, output.reward) == ([], 1)
    assert results(output) == ["Error: KeyError: 'atlantis'", "Paris"]


async def test_a_property_is_not_a_tool_but_a_cached_method_is():
    class Shelf(Toolset):
        @functools.cached_property
        def books(self):
            """What it holds."""
            return ["Emma"]

        @functools.cache  # noqa: B019
        def count(self):
            """Counts the books."""
            return len(self.books)

    output = await play(taskset(toolsets=(Shelf,)), [("count", {})])
    assert ([tool["function"]["name"] for tool in output.oai_tools], results(output)) == (["count"], ["1"])


async def test_a_sandbox_fault_in_a_tool_is_not_scored():
    output = await play(KIT, [("fail", {"how": "sandbox"}), ("halve", {"number": 1})])
    assert (output.reward, output.error.type, output.error.stage) == (None, "SandboxError", "run")


async def test_output_is_capped_at_both_ends():
    options = {"tools": {"Kit": {"max-output": 20}}}
    output = await play(KIT, [("shout", {"length": 1000}), ("draw", {"size": 17 << 20})], taskset_options=options)
    assert results(output) == [
        "A.........\n[988 characters left out]\n...Z\\ud800",
        "A picture.\n[images over 16 MiB left out]",
    ]


async def test_images_follow_the_results_in_a_user_message():
    output = await play(KIT, [("draw", {"size": 3}), ("halve", {"number": 1})])
    assert [message["role"] for message in output.completion] == ["assistant", "tool", "tool", "user", "assistant"]
    assert results(output) == ["A picture.", "0.5"]
    assert output.completion[3]["content"] == [
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,eHh4"}}
    ]


async def test_setup_runs_once_and_setup_task_on_each_rollouts_own_copy():
    class Counter(Toolset):
        def setup(self):
            self.setups = [*getattr(self, "setups", []), "setup"]

        def setup_task(self, task, rollout):
            self.count = task.answer

        async def bump(self):
            """Counts."""
            self.count += 1
            return [self.setups, self.count]

    with StandIn(in_turn([("bump", {})], [("bump", {})])) as engine:
        async with worker(taskset(Task(prompt="Go.", answer=10), toolsets=(Counter,)), engine.url) as run:
            outputs = await run(n=3)
    assert [results(output) for output in outputs] == [['[["setup"],11]', '[["setup"],12]']] * 3


async def test_a_shared_toolset_is_one_object_for_all_rollouts():
    class Counter(Toolset):
        count = 0

        async def bump(self):
            """Counts."""
            self.count += 1
            return self.count

    options = {"tools": {"counter": {"placement": "shared"}}}
    with StandIn(in_turn([("bump", {})])) as engine:
        async with worker(taskset(toolsets=(Counter,)), engine.url, options) as run:
            outputs = await run(n=3)
    assert sorted(results(output)[0] for output in outputs) == ["1", "2", "3"]


def toolset(**members):
    return taskset(toolsets=(type("Odd", (Toolset,), members),))


def documented(self):
    """Does nothing."""


class NoTools(Harness):
    async def run(self, episode):
        pass


@pytest.mark.parametrize(
    ("cls", "settings", "reason"),
    [
        (toolset(helper=lambda self: 1), {}, "Odd.helper needs a docstring"),
        (toolset(), {}, "Odd has no public method"),
        (toolset(timeout=documented), {}, "a tool needs another name"),
        (toolset(tool=lambda self, *rest: 1), {}, r"\*rest cannot be passed by name"),
        (toolset(tool=documented, placement="shared", setup_task=documented), {}, "a shared one is given no task"),
        (toolset(tool=documented, placement="nearby"), {}, "choose from: beside"),
        (toolset(tool=documented, setup=lambda self: 1 / 0), {}, "Odd.setup raised ZeroDivisionError"),
        (taskset(toolsets=Kit), {}, "must be a tuple of Toolset classes"),
        (taskset(toolsets=(Kit, type("Twin", (Kit,), {}))), {}, "Kit and Twin both have a tool 'search'"),
        (KIT, {"taskset_options": {"tools": {"kti": {"placement": "shared"}}}}, "did you mean 'kit'"),
        (KIT, {"taskset_options": {"tools": {"kit": {"placement": "shared", "url": "http://a"}}}}, "not both"),
        (KIT, {"taskset_options": {"user": {"placement": "shared"}}}, "it has no user"),
        (KIT, {"harness": name_of(NoTools)}, "it has tools, and the .* harness cannot call any"),
    ],
)
async def test_what_cannot_work_is_refused_at_start_up(cls, settings, reason):
    with pytest.raises(ConfigError, match=reason):
        await play(cls, **settings)


def test_only_what_is_used_is_imported():
    program = """
import asyncio, sys
from tests.support.engine import StandIn
from tests.support.rollouts import rollout
with StandIn() as engine:
    for name in "reverse-text", "glossary":
        assert asyncio.run(rollout(name, engine.url)).is_completed
        print(*sorted({"mcp", "httpx2", "docstring_parser"} & sys.modules.keys()))
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert printed.splitlines()[-2:] == ["", "docstring_parser"]
