"""A trainer written against the release: `trainer.py ADDRESS KEY [POSITION]` prints what it got, as JSON."""

import asyncio
import json
import sys

from envserver import AsyncClient, Client, RequestError

address, key, *position = sys.argv[1:]


def summary(output):
    [branch] = output.branches
    return {
        "example": output.example_id,
        "reward": output.reward,
        "metrics": output.metrics,
        "state": output.state,
        "stop": output.stop_condition,
        "roles": [message["role"] for message in output.prompt + output.completion],
        "turns": [[turn.start, turn.end, turn.finish_reason] for turn in output.trajectory],
        "ids": branch.token_ids.tolist(),
        "mask": branch.loss_mask.tolist(),
        "versions": branch.policy_versions.tolist(),
    }


async def inline():
    async with AsyncClient(address, key=key) as client:
        return [summary(output) async for output in client.rollouts([{"prompt": "21", "answer": "42"}])]


got = {}
with Client(address, key=key) as client:
    got["sizes"] = {name: taskset.size for name, taskset in client.info().tasksets.items()}
    client.pause()
    client.set_policy_version(7)
    got["paused"] = [client.status().policy.paused]
    client.resume()
    got["paused"].append(client.status().policy.paused)
    outputs = client.rollouts(range(3), state_columns=["stages"], sampling={"temperature": 0.5})
    got["rollouts"] = sorted(map(summary, outputs), key=lambda output: output["example"])
    got["groups"] = sorted([output.example_id for output in group] for group in client.groups([3, 4], n=2))
    try:
        list(client.rollouts([99]))
    except RequestError as error:
        got["refusal"] = error.code
    batches = client.batches(size=1, n=2, in_flight=1, seed=3, position=json.loads(position[0]) if position else None)
    got["batches"] = [[[output.example_id for output in group] for group in next(batches)] for _ in range(2)]
    got["position"] = batches.position()
    got["next"] = [[[output.example_id for output in group] for group in next(batches)] for _ in range(2)]
    batches.close()
got["inline"] = asyncio.run(inline())
print(json.dumps(got))
