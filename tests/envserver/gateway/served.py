"""What the gateway's tests serve."""

from envserver import Harness, HarnessConfig, Task, Taskset, TasksetConfig, group_reward, reward


class Script(Harness[HarnessConfig]):
    """Calls a tool, and goes on. On the `fork` task, it then asks an aside, and returns to the first conversation."""

    async def run(self, episode):
        tools = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
        messages = episode.messages
        first = (await episode.session.complete(messages, tools)).message
        messages += [first, {"role": "tool", "tool_call_id": first["tool_calls"][0]["id"], "content": "seen"}]
        second = (await episode.session.complete(messages, tools)).message
        if episode.task.prompt == "fork":
            await episode.session.complete([*messages[:-1], messages[-1] | {"content": "another result"}], tools)
        await episode.session.complete([*messages, second, {"role": "user", "content": "Go on."}], tools)


class Plays(Taskset[Task, TasksetConfig]):
    harness = f"{__file__}:Script"

    def load_tasks(self):
        return [Task(prompt=word, system_prompt="Be brief.", info={"word": word}) for word in WORDS]

    @reward(0.5)
    async def turns(self, task, rollout):
        return 1 / 0 if task.prompt == "broken" else rollout.turns


class Grouped(Plays):
    @group_reward
    async def rank(self, task, rollouts):
        return list(range(len(rollouts)))


class BothSides(Harness[HarnessConfig]):
    async def run(self, episode):
        for name in ("a", "b"):
            await episode.agent(name).complete([*episode.messages, {"role": "user", "content": name}])


class Duel(Plays):
    agents, harness = ("a", "b"), f"{__file__}:BothSides"

    async def turns(self, task, rollout):
        return {"a": 2, "b": -2}


WORDS = ("straight", "fork", "broken", "refused", "hang")
