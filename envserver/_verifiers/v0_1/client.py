"""The model client that an environment is given: every call goes through the rollout's `Session`."""

import time
from typing import Any, NoReturn

import verifiers as vf
from verifiers.clients import OpenAIChatCompletionsClient

from envserver.protocol.output import Message
from envserver.workers.errors import RolloutFault, TasksetError
from envserver.workers.inference.calls import AGENT_OPTIONS, Generation, Tokens
from envserver.workers.session.session import RolloutStopped, Session


class SessionClient(OpenAIChatCompletionsClient):  # type: ignore[misc]
    def __init__(self, session: Session) -> None:
        super().__init__(None)
        self._session = session
        self.state: Any = None
        """The state of the first call, for a rollout that is cut off before it can return one."""
        self.was_refused = False

    @property
    def client(self) -> NoReturn:
        raise TasksetError("there is no OpenAI client behind state['client']; use get_model_response", retryable=False)

    async def close(self) -> None:
        pass

    async def get_response(
        self, prompt: Any, model: str, sampling_args: dict[str, Any], tools: Any = None, state: Any = None, **_: Any
    ) -> Any:
        if model != self._session.model:
            raise TasksetError(f"the environment called {model!r} through the policy's client", retryable=False)
        self.state = state if self.state is None else self.state
        messages = [_message(message) for message in (await self.to_native_prompt(prompt))[0]]
        options = {name: sampling_args[name] for name in AGENT_OPTIONS if sampling_args.get(name) is not None}
        try:
            generation = await self._session.complete(messages, await self.to_native_tools(tools), options)
        except RolloutStopped as stop:
            self.was_refused = True
            raise vf.OverlongPromptError(str(stop)) from None  # the one error after which it ends in good order
        except RolloutFault:
            self.was_refused = True
            raise
        return _response(generation, model)


def _message(native: Message) -> Message:
    return {name: value for name, value in native.items() if value is not None} | {"content": native["content"] or ""}


def _response(generation: Generation, model: str) -> Any:
    message, usage = generation.message, generation.usage
    calls = [vf.ToolCall(id=call["id"], **call["function"]) for call in message.get("tool_calls", ())]
    return vf.Response(
        id="",
        created=int(time.time()),
        model=model,
        usage=vf.Usage(
            prompt_tokens=usage.prompt_tokens,
            reasoning_tokens=0,
            completion_tokens=usage.completion_tokens,
            total_tokens=usage.prompt_tokens + usage.completion_tokens,
        ),
        message=vf.ResponseMessage(
            content=message["content"],
            reasoning_content=message.get("reasoning_content"),
            tool_calls=calls or None,
            finish_reason=generation.finish_reason,
            is_truncated=generation.finish_reason == "length",
            tokens=_tokens(generation.tokens) if generation.tokens else None,
        ),
    )


def _tokens(tokens: Tokens) -> Any:
    """Convert a turn's tokens, for reward functions that count them. The trainer's come from the session."""
    prompt, sampled = memoryview(tokens.prompt_ids).cast("i"), memoryview(tokens.sampled_ids).cast("i")
    return vf.ResponseTokens.model_construct(
        prompt_ids=prompt.tolist(),
        prompt_mask=[0] * len(prompt),
        completion_ids=sampled.tolist(),
        completion_mask=[1] * len(sampled),
        completion_logprobs=memoryview(tokens.logprobs).cast("f").tolist(),
    )
