"""A taskset, toolset, user and harness written against the release. Both versions run it, so it never changes."""

import json

from envserver import Harness, HarnessConfig, State, Task, Taskset, TasksetConfig, Toolset, User, metric, reward


class Notes(State):
    stages: tuple[str, ...] = ()


class Calculator(Toolset):
    def double(self, number: int) -> str:
        """Double a number."""
        return str(2 * number)


class Doubter(User):
    def respond(self, rollout):
        return "Sure?" if rollout.turns == 2 else None


class DoublesConfig(TasksetConfig):
    size: int = 6


class Doubles(Taskset[Task, DoublesConfig]):
    state = Notes
    toolsets = (Calculator,)
    user = Doubter

    def load_tasks(self):
        return [Task(prompt=str(number), answer=str(2 * number)) for number in range(self.config.size)]

    async def setup(self, task, rollout):
        rollout.state.stages += ("setup",)

    async def finalize(self, task, rollout):
        rollout.state.stages += ("finalize",)

    @reward
    async def correct(self, task, rollout):
        return rollout.reply == task.answer

    @metric
    async def messages(self, task, rollout):
        return len(rollout.messages)


class LoopConfig(HarnessConfig):
    advice: str = "Use the tool."


class Loop(Harness[LoopConfig]):
    tool_access = "direct"
    supports_user = True

    async def run(self, episode):
        messages = [{"role": "system", "content": self.config.advice}, *episode.messages]
        while True:
            reply = await episode.session.complete(messages, episode.tools.schemas)
            messages.append(reply.message)
            if calls := reply.message.get("tool_calls"):
                function = calls[0]["function"]
                result = await episode.tools.call(function["name"], json.loads(function["arguments"]))
                messages.append({"role": "tool", "tool_call_id": calls[0]["id"], "content": result.text})
            elif said := await episode.user_message():
                messages.append(said)
            else:
                return
