"""Several agents in one rollout, and credit for single turns."""

import asyncio

import aiohttp
import pytest

from envserver import (
    Harness,
    HarnessConfig,
    Sandbox,
    State,
    Task,
    Taskset,
    TasksetConfig,
    Toolset,
    group_reward,
    reward,
    stop,
    to_arrays,
)
from tests.support import coins
from tests.support.conversations import Scored, assert_exact, user
from tests.support.engine import Fail, Say, StandIn
from tests.support.rollouts import name_of, rollout, worker


class Duel(Taskset[Task, TasksetConfig]):
    agents = ("a", "b")

    def load_tasks(self):
        return [Task(prompt="Play.")]

    @reward
    def win(self, task, rollout):
        rollout.info["replies"] = {name: agent.reply for name, agent in rollout.agents.items()}
        return {"a": 1.0, "b": -1.0}

    @reward(weight=0.5)
    async def showed_up(self, task, rollout):
        return 1.0


def harness(play):
    class Scripted(Harness[HarnessConfig]):
        async def run(self, episode):
            await play(episode)

    return name_of(Scripted)


def echo(body):
    return f"re: {body['messages'][-1]['content']}"


async def duel(episode):
    histories = {"a": [], "b": []}
    for move, name in enumerate("abab"):
        histories[name].append(user("Play." if move < 2 else f"move {move}"))
        histories[name].append((await episode.agent(name).complete(histories[name])).message)


async def test_each_agent_has_its_own_branch_and_reward_even_from_the_same_prompt():
    with StandIn(echo) as engine:
        output = await rollout(Duel, engine.url, harness=harness(duel), limits={"max_turns": 2})
    assert_exact(output, engine.calls)
    assert (output.rewards, output.reward, output.stop_condition) == ({"a": 1.5, "b": -0.5}, 0.5, "completed")
    assert [(branch.agent, branch.reward) for branch in output.branches] == [("a", 1.5), ("b", -0.5)]
    messages = output.prompt + output.completion
    said = [(turn.agent, turn.branch, messages[turn.message]["content"]) for turn in output.trajectory]
    assert said == [("a", 0, "re: Play."), ("b", 1, "re: Play."), ("a", 0, "re: move 2"), ("b", 1, "re: move 3")]
    assert output.parents == [-1, 0, 1, 2, -1, 4, 5, 6]
    assert output.info["replies"] == {"a": "re: move 2", "b": "re: move 3"}
    assert (output.metrics["win/b"], output.metrics["forks"]) == (-1.0, 0)
    assert to_arrays([output]).reward[:, 0].tolist() == [1.5, -0.5]


async def test_an_untrained_agent_has_no_loss_and_may_use_the_operators_model():
    async def run(episode):
        await episode.agent("a").complete([user("Play.")])
        await episode.agent("b", train=False).complete([user("Answer.")])
        await episode.agent("referee", train=False, model="big").complete([user("Who won?")])

    with StandIn(echo) as engine, StandIn(echo, token_ids=False) as other:
        models = {"big": {"model": "big-1", "inference_url": other.url, "temperature": 0}}
        output = await rollout(Duel, engine.url, harness=harness(run), models=models, sampling={"max_tokens": 99})
    assert_exact(output, engine.calls[:1])
    assert output.rewards == {"a": 1.5}
    assert output.info["replies"] == {"a": "re: Play.", "b": "re: Answer.", "referee": "re: Who won?"}
    assert (engine.calls[1].body["max_tokens"], other.calls[0].body["temperature"]) == (99, 0)
    referee = output.untrained["referee"]
    assert (referee.model, referee.messages[-1]["content"], referee.turns[0].after) == ("big-1", "re: Who won?", 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "c"}, "trains no agent 'c'"),
        ({"name": "b", "model": "big"}, "its model is the trainer's"),
        ({"name": "c", "train": False, "model": "http://elsewhere"}, "configured no model"),
        ({"name": "a", "train": False}, "first used with train=True"),
    ],
)
async def test_a_misused_agent_is_an_error_even_if_the_harness_carries_on(options, message):
    async def run(episode):
        await episode.agent("a").complete([user("Play.")])
        with pytest.raises(Exception, match=message):
            episode.agent(**options)

    with StandIn() as engine:
        output = await rollout(Duel, engine.url, harness=harness(run))
    assert (output.rewards, output.error.type, output.branches[0].reward) == ({}, "HarnessError", None)


@pytest.mark.parametrize("value", [{"a": 1}, {"a": 1, "b": 0, "c": 0}, {"a": 1, "b": float("nan")}])
async def test_a_dict_needs_a_number_for_each_agent(value):
    class Odd(Duel):
        async def win(self, task, rollout):
            return value

    with StandIn() as engine:
        assert (await rollout(Odd, engine.url, harness=harness(duel))).error.type == "ScoringError"


async def test_an_agent_may_have_copies_and_another_may_never_move():
    class BestOfTwo(Duel):
        async def win(self, task, rollout):
            return {name: float(agent.reply == "re: a#2") for name, agent in rollout.agents.items() if agent.messages}

    async def run(episode):
        for name in ("a", "a#2"):
            await episode.agent(name).complete([user(name)])

    with StandIn(echo) as engine:
        assert (await rollout(BestOfTwo, engine.url, harness=harness(run))).rewards == {"a": 0.5, "a#2": 1.5}


async def test_a_stop_comes_before_an_agents_first_turn_and_a_reward_still_finds_that_agent():
    class Sudden(Duel):
        @stop
        async def at_once(self, task, rollout):
            return True

    async def alone(episode):
        await episode.agent("a").complete([user("Play.")])

    for play in (duel, alone):
        with StandIn(echo) as engine:
            output = await rollout(Sudden, engine.url, harness=harness(play))
        assert output.info["replies"] == {"a": "re: Play.", "b": ""}


@pytest.mark.parametrize(("train", "refused", "reward"), [(True, "bad", 0.5), (False, "bad", 1.5), (False, "", None)])
async def test_a_bad_first_call_as_another_agent_is_no_escape_unless_its_model_takes_none(train, refused, reward):
    async def run(episode):
        await episode.agent("a").complete([user("Play.")])
        engine.script = lambda body: Fail(400) if refused in body["messages"][0]["content"] else "OK"
        episode.agent("b", train=train)
        access = await episode.proxy("b")
        async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {access.secret}"}) as http:
            await http.post(f"{access.url}/v1/chat/completions", json={"messages": [user("bad")]})

    with StandIn(echo) as engine:
        assert (await rollout(Duel, engine.url, harness=harness(run))).reward == reward


async def test_refused_calls_cannot_make_the_result_too_large(monkeypatch):
    monkeypatch.setattr("envserver.workers.session.session._MOST_UNTRUSTED_BYTES", 50_000)
    monkeypatch.setattr("envserver.workers.running.outputs.MAX_RESULT_BYTES", 100_000)

    async def run(episode):
        await episode.agent("a").complete([user("Play.")])
        engine.script = lambda body: Fail(400)
        access = await episode.proxy("a")
        async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {access.secret}"}) as http:
            for digit in "123456":
                await http.post(f"{access.url}/v1/chat/completions", json={"messages": [user(digit * 20_000)]})

    with StandIn() as engine:
        output = await rollout(Duel, engine.url, harness=harness(run))
    assert (output.rewards["a"], output.stop_condition) == (1.5, "context_length")


async def test_an_agent_that_a_crashed_harness_left_running_is_refused():
    left, may_go_on = [], asyncio.Event()

    async def run(episode):
        async def play():
            await may_go_on.wait()
            await session.complete([user("Play.")])

        session = episode.agent("b")
        left.append(asyncio.create_task(play()))
        raise ValueError

    with StandIn() as engine:
        async with worker(Duel, engine.url, harness=harness(run)) as run_one:
            await run_one()
            may_go_on.set()
            with pytest.raises(Exception, match="the rollout is over"):
                await left[0]
    assert not engine.calls


class Purse(State):
    is_paid: bool = False
    coins: int = 0


class Chest(Toolset):
    timeout = 0.05

    async def open(self, rollout, how: str) -> str:
        """Open the chest."""
        if not rollout.state.is_paid:
            rollout.state.is_paid = True
            rollout.credit(1)
        if how == "slowly":
            await asyncio.Event().wait()
        rollout.state.coins = "many" if how == "greedily" else 1
        return "open"


async def test_credit_is_undone_with_the_state_so_that_it_cannot_be_had_twice():
    class Treasure(Taskset[Task, TasksetConfig]):
        state, toolsets = Purse, (Chest,)
        load_tasks, showed_up = Duel.load_tasks, Duel.showed_up

    replies = iter([*(Say(tool_calls=[("open", {"how": how})]) for how in ("slowly", "greedily", "well")), "Done."])
    with StandIn(lambda body: next(replies)) as engine:
        output = await rollout(Treasure, engine.url)
    assert ([turn.credit for turn in output.trajectory], output.reward) == ([0, 0, 1, 0], 1.5)


async def test_each_agent_has_a_proxy_secret_of_its_own():
    async def run(episode):
        async with aiohttp.ClientSession() as http:
            for name in "ba":
                access = await episode.proxy(name)
                headers = {"Authorization": f"Bearer {access.secret}"}
                await http.post(f"{access.url}/v1/chat/completions", json={"messages": [user(name)]}, headers=headers)

    with StandIn(echo) as engine:
        output = await rollout(Duel, engine.url, harness=harness(run))
    assert output.info["replies"] == {"b": "re: b", "a": "re: a"}


async def test_a_group_reward_may_score_each_agent():
    class Ranked(Duel):
        @group_reward
        def rank(self, task, rollouts):
            rollouts[1].credit(4, agent="a")
            return [{"a": 10.0, "b": 20.0}, 0.0]

    with StandIn() as engine:
        async with worker(Ranked, engine.url, harness=harness(duel)) as run:
            outputs = await run(n=2)
    assert [output.rewards for output in outputs] == [{"a": 11.5, "b": 19.5}, {"a": 5.5, "b": -0.5}]


def collector(body):
    return Say(tool_calls=[("pick", {})]) if len(body["messages"]) == 1 else "Verdict: yes"


@pytest.mark.parametrize("placement", ["beside", "runtime"])
async def test_credit_from_a_tool_a_user_and_a_reward_lands_on_each_turns_last_token(placement):
    with StandIn(collector) as engine:
        options = {"tools": {"coins": {"placement": placement}}}
        output = await rollout(coins.__file__, engine.url, taskset_options=options)
    assert [turn.credit for turn in output.trajectory] == [-1.75, 0.5, 0.5]
    assert output.reward == output.branches[0].reward == 2 - 0.75
    spans = [[turn.branch, turn.start, turn.end] for turn in output.trajectory]
    assert output.info["spans"] == [[*span, credit] for span, credit in zip(spans, [0.25, 0.5, 0.5], strict=True)]
    arrays = to_arrays([output, output], pack_to=2 * len(output.branches[0]))
    ends = [end - 1 + offset for offset in (0, len(output.branches[0])) for _, _, end in spans]
    assert arrays.token_credit[0].nonzero()[0].tolist() == ends
    assert arrays.token_credit[0, ends].tolist() == [-1.75, 0.5, 0.5] * 2
    saved = {name: (each.messages[-1]["content"], each.turns[0].after) for name, each in output.untrained.items()}
    assert saved == {"user": ("Verdict: yes", 2), "judge": ("Verdict: yes", 4)}
    assert output.untrained["judge"].turns[0].usage.completion_tokens == 13


async def test_a_fresh_sandbox_has_none_of_the_rollouts_files():
    class Apart(Duel):
        sandbox = Sandbox()

        async def finalize(self, task, rollout):
            await (await rollout.runtime()).write("mine", "1")
            async with rollout.fresh_sandbox() as fresh:
                rollout.info["listing"] = (await fresh.run("touch theirs; ls")).stdout

    with StandIn() as engine:
        assert (await rollout(Apart, engine.url, harness=harness(duel))).info["listing"] == "theirs\n"


async def test_an_attribute_that_is_only_named_agents_leaves_a_taskset_with_one():
    class Travel(Scored):
        agents = ("Thomas Cook", "Kuoni")

    with StandIn() as engine:
        assert (await rollout(Travel, engine.url)).rewards == {"policy": 1.0}
