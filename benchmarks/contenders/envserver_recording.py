"""Plays the long conversation through a `Session`, and prints what each turn cost."""

import asyncio
import json
import sys

from benchmarks.long_conversation import MODEL, RENDERER, Stopwatch, play
from envserver import Rollout, RolloutOutput
from envserver.protocol.framing import encode
from envserver.protocol.request import Sampling
from envserver.workers.config import RolloutConfig
from envserver.workers.inference.client import Inference
from envserver.workers.inference.http import Http
from envserver.workers.running.outputs import write_traces
from envserver.workers.session.outcome import Outcome
from envserver.workers.session.session import CallSettings, Session
from envserver.workers.session.trace import Trace


class _Owner:
    """Stands for the rollout, which has no taskset to show anything to."""

    outcome, stop_reason, prompt, replay = Outcome(Rollout(), 3600), None, None, None

    def show_messages(self, trace: Trace) -> None:
        pass

    def show_turn(self, *turn: object, is_main: bool) -> None:
        pass


async def main(url: str, tokenizer: str) -> None:
    options = {"client": "tokens", "tokenizer": tokenizer, "renderer": RENDERER}
    config, http = RolloutConfig.parse({"inference_url": url, "inference": options}), Http()
    inference = Inference(config, http)
    await inference.connect()
    session = Session(inference, CallSettings(MODEL, Sampling(max_tokens=256), "0", config.limits), _Owner(), Trace())
    output = RolloutOutput(rollout_id="0", group_id="0", example_id=0, task="long")
    recording, sizes = Stopwatch(), []
    for name in ("add_messages", "earlier", "count_new_tokens", "add_turn"):
        setattr(Trace, name, recording.wrap(getattr(Trace, name)))

    def read(body: dict) -> list[dict]:
        write_traces(output, [session.trace], session.trace.turns)
        sizes.append({"tokens": sum(map(len, output.branches)), "bytes": len(encode(output))})
        return body["messages"]

    async def take_turn(messages: list[dict]) -> tuple[str, int]:
        generation = await session.complete(messages)
        return generation.message["content"], generation.usage.prompt_tokens

    turns = await play(read, take_turn, recording)
    await http.close()
    print(json.dumps({"turns": turns, "branches": len(output.branches), "sizes": sizes}))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
