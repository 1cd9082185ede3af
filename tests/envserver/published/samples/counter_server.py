"""Two OpenEnv servers on $PORT, at / and /tools. Each has room for one session."""

import os

import uvicorn
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from pydantic import field_validator


class Add(Action):
    """Add to the total."""

    amount: int

    @field_validator("amount")
    @classmethod
    def _lucky(cls, amount):
        if amount == 13:
            raise ValueError("unlucky")
        return amount


class Total(Observation):
    total: int
    target: int
    secret: str = "hidden"


class Counter(Environment):
    state = State()

    def reset(self, seed=None, fail=False):
        assert not fail, "asked to"
        self.total, self.target = 0, seed + 3
        return Total(total=0, target=self.target)

    def step(self, action):
        if action.amount == 99:
            os._exit(1)
        self.total += 0 // action.amount + action.amount
        done = self.total >= self.target
        return Total(
            total=self.total, target=self.target, done=done, reward=self.total == self.target if done else -0.25
        )


class Shouter(MCPEnvironment):
    state = State()

    def __init__(self):
        tools = FastMCP("shouter")

        @tools.tool
        def shout(text: str) -> str:
            """Say it louder."""
            return text.upper()

        super().__init__(tools)

    def reset(self, **_):
        return Observation()

    def _step_impl(self, action, **_):
        raise NotImplementedError


app = create_fastapi_app(Counter, Add, Total)
app.mount("/tools", create_fastapi_app(Shouter, CallToolAction, CallToolObservation))
uvicorn.run(app, port=int(os.environ["PORT"]), log_level="error", ws_ping_interval=0.2, ws_ping_timeout=2)
