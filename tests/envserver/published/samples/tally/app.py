"""A NeMo Gym resources server of both kinds. Its session holds a total, which should come to the row's target."""

import sys

from fastapi import HTTPException, Request
from nemo_gym.base_resources_server import BaseVerifyRequest, BaseVerifyResponse, SimpleResourcesServer
from nemo_gym.server_utils import SESSION_ID_KEY
from pydantic import BaseModel
from resources_servers.gymnasium import GymnasiumServer, extract_text

totals = {}


class Add(BaseModel):
    amount: int


class Verify(BaseVerifyRequest):
    target: int


class Verdict(BaseVerifyResponse):
    reward_components: dict[str, float]


class Steps(GymnasiumServer):
    async def reset(self, metadata, session_id=None):
        self.session_state[session_id] = 0
        return f"{len(self.session_state)} open", {"supports_explicit_close": True}

    async def step(self, action, metadata, session_id=None):
        calls = [item for item in action.output if item.type == "function_call"]
        if calls:
            return None, 0, False, False, {"tool_outputs": [self.tool_output(call, "seen") for call in calls]}
        if refusal := metadata.get("refusal"):
            raise HTTPException(400, refusal)
        self.session_state[session_id] += int(extract_text(action) or 0)
        done = self.session_state[session_id] == metadata["target"]
        return "more", 1 if done else -0.25, done, False, {}


class Tally(SimpleResourcesServer):
    ray_enabled = False

    def setup_webserver(self):
        assert sys.modules["ray"] is None
        steps = Steps(config=self.config, server_client=self.server_client)
        app = super().setup_webserver()
        app.post("/add")(self.add)
        app.post("/reset")(steps._reset_endpoint)
        app.post("/step")(steps._step_endpoint)

        @app.post("/close")
        async def close(request: Request):
            await steps.close_session(request.session[SESSION_ID_KEY])

        return app

    async def add(self, body: Add, request: Request):
        session = request.session[SESSION_ID_KEY]
        totals[session] = totals.get(session, 0) + body.amount
        return {"total": totals[session]}

    async def verify(self, body: Verify, request: Request) -> Verdict:
        text = extract_text(body.response)
        assert text != "poison" and body.target >= 0
        return Verdict(
            **body.model_dump(),
            reward=1 if totals.get(request.session[SESSION_ID_KEY]) == body.target else -1,
            reward_components={"items": len(body.response.output), "text": len(text)},
            mask_sample=text == "mask",
            failure_reason="no judge" if text == "mask" else None,
        )
