import asyncio

import pytest

from envserver import ConfigError, Harness, Improvise, Task, Toolset, User
from tests.support.engine import Fail, Say, StandIn, decode
from tests.support.rollouts import name_of, rollout, worker
from tests.support.tools import in_turn, play, taskset


class Scripted(User):
    def setup_task(self, task, rollout):
        self.lines = iter(["First?", "Second?"])

    def respond(self, rollout):
        return next(self.lines, None)


class Customer(User):
    async def respond(self, rollout):
        return Improvise("You want a refund.")


def said(output):
    return [message["content"] for message in output.prompt + output.completion]


def trained(output):
    [branch] = output.branches
    return decode(token for token, mask in zip(branch.token_ids, branch.loss_mask, strict=True) if mask)


async def test_the_user_answers_until_it_has_nothing_to_say_and_is_never_trained():
    output = await play(taskset(user=Scripted), "a", "b", "c")
    assert said(output) == ["Go.", "a", "First?", "b", "Second?", "c"]
    assert (trained(output), output.stop_condition) == ("abc", "completed")


@pytest.mark.parametrize(
    "task", [Task(system_prompt="Be kind."), Task(prompt=[{"role": "system", "content": "Be kind."}])]
)
async def test_with_no_prompt_the_user_opens(task):
    output = await play(taskset(task, user=Scripted), "a", "b")
    assert [message["content"] for message in output.prompt] == ["Be kind.", "First?"]
    assert said(output)[2:] == ["a", "Second?", "b"]


async def test_a_users_list_is_its_message_even_with_no_image_in_it():
    class Brief(User):
        def respond(self, rollout):
            return ["Look.", "Well?"] if rollout.turns == 1 else []

    output = await play(taskset(user=Brief), "a", "b", limits={"max_turns": 3})
    assert said(output) == ["Go.", "a", "Look.\nWell?", "b"]


async def test_a_retry_does_not_skip_the_opening():
    failures = [Fail(429)]
    with StandIn(lambda body: failures.pop() if failures else "ok") as engine:
        retries = {"model": {"max_retries": 0}, "rollout": {"max_retries": 1, "first_wait": 0}}
        output = await rollout(taskset(Task(), user=Scripted), engine.url, retries=retries)
    assert (output.attempt, said(output)) == (2, ["First?", "ok", "Second?", "ok"])


async def hang(self, rollout):
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("task", "respond", "reason"),
    [
        (None, lambda self, rollout: 1 / 0, "Odd.respond failed: ZeroDivisionError"),
        (None, hang, "Odd.respond did not finish in 0.5 s"),
        (Task(), lambda self, rollout: None, "the task has no prompt, and the user said nothing"),
    ],
)
async def test_a_users_failure_is_not_the_policys(task, respond, reason):
    user = type("Odd", (User,), {"respond": respond, "timeout": 0.5 if respond is hang else 60})
    output = await play(taskset(task, user=user))
    assert (output.reward, output.error.type) == (None, "TasksetError")
    assert reason in output.error.message


async def test_a_model_plays_the_user_and_sees_what_a_person_would(monkeypatch):
    class Kit(Toolset):
        def check(self):
            """Checks."""
            return "private"

    monkeypatch.setenv("OPENAI_API_KEY", "the policy's")
    policy = in_turn([("check", {})], Say("Sure.<|im_end|>", reasoning="private"), "Bye.")
    lines = ["[END]", "Thanks.", "Refund, please."]
    cls = taskset(Task(system_prompt="private"), user=Customer, toolsets=(Kit,))
    with StandIn(policy) as engine, StandIn(lambda body: lines.pop(), token_ids=False) as actor:
        options = {"user": {"inference_url": actor.url, "model": "actor"}}
        output = await rollout(cls, engine.url, taskset_options=options)
    assert [m["content"] for m in output.prompt + output.completion if m["role"] == "user"] == [
        "Refund, please.",
        "Thanks.",
    ]
    assert "Thanks" not in trained(output)
    assert len(output.trajectory) == 3
    briefing, _, *rest = actor.calls[-1].body["messages"]
    assert "You want a refund." in briefing["content"]
    assert [(message["role"], message["content"]) for message in rest] == [
        ("assistant", "Refund, please."),
        ("user", "Sure.<\u200b|im_end|>"),
        ("assistant", "Thanks."),
        ("user", "Bye."),
    ]
    assert "Authorization" not in actor.calls[0].headers


async def test_the_users_time_is_not_the_policys():
    lines = ["[END]", "More."]

    async def script(body):
        if body["messages"][0]["role"] != "system":
            return "ok"
        await asyncio.sleep(3.2 if len(lines) == 2 else 0)
        return lines.pop()

    with StandIn(script) as engine:
        output = await rollout(taskset(user=Customer), engine.url, timeout={"rollout": 3})
    assert (said(output), output.stop_condition) == (["Go.", "ok", "More.", "ok"], "completed")


async def test_a_failing_user_model_is_a_fault_and_an_overfull_one_is_truncation():
    with StandIn(lambda body: "x" * 900) as engine, StandIn(lambda body: Fail(400), max_model_len=800) as actor:
        async with worker(
            taskset(user=Customer), engine.url, {"user": {"inference_url": actor.url, "model": "a"}}
        ) as run:
            [overfull] = await run()
            engine.script = in_turn()
            [failed] = await run()
    assert (overfull.reward, overfull.is_truncated, overfull.stop_condition) == (1, True, "context_length")
    assert (failed.reward, failed.error.stage) == (None, "run")
    assert "HTTP 400" in failed.error.message


async def test_what_cannot_work_is_refused_at_start_up():
    class Deaf(Harness):
        async def run(self, episode):
            pass

    with pytest.raises(ConfigError, match=r"it has a user, and the .* harness cannot talk to one"):
        await play(taskset(user=Scripted), harness=name_of(Deaf))
    with pytest.raises(ConfigError, match="a shared one is given no task"):
        await play(taskset(user=Scripted), taskset_options={"user": {"placement": "shared"}})
    with pytest.raises(ConfigError, match=r"must take \(self, rollout\)"):
        await play(taskset(user=type("Odd", (User,), {"respond": lambda self, task, rollout: None})))
