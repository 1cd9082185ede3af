"""Two players name numbers, twice each, and the higher total wins. An untrained referee has the last word."""

import verifiers.v1 as vf

SEAT = vf.AgentConfig(harness={"id": "null"})


class DuelConfig(vf.EnvConfig):
    a: vf.AgentConfig = SEAT
    b: vf.AgentConfig = SEAT
    referee: vf.AgentConfig = SEAT


class Duel(vf.Env[DuelConfig]):
    async def setup(self, agents):
        agents.referee.trainable = False

    async def run(self, task, agents):
        lead = 0
        async with agents.a.interaction(task) as a, agents.b.interaction(task) as b:
            for sign, name, player in 2 * ((1, "a", a), (-1, "b", b)):
                segment = await player.turn(f"You are {name}.")
                lead += 0 if segment.terminated else sign * int(segment.last_reply)
        await agents.referee.run(task.with_data(prompt="Who won?"))
        a.trace.record_reward("lead", lead)
        b.trace.record_reward("lead", -lead)


class Duels(vf.Taskset[vf.Task, vf.TasksetConfig]):
    def load(self):
        return [vf.Task(vf.TaskData(system_prompt="Name a number."))]


__all__ = ["Duel", "Duels"]
