"""`GATEWAY DECOY_URL`: uses verifiers 0.4.0 as prime-rl does, and prints what comes back."""

import asyncio
import json
import sys

from verifiers.v1.configs.client import TrainClientConfig
from verifiers.v1.serve import EnvClient
from verifiers.v1.types import SamplingConfig
from verifiers.v1.utils.loaders import load_taskset, taskset_config_type


def summary(episode, task):
    return {
        "same_task": (episode.task.key, episode.task.hash) == (task.key, task.hash),
        "ok": episode.ok,
        "errors": [error.type for error in episode.errors],
        "traces": [
            {
                "reward": trace.reward,
                "agent": trace.agent.name,
                "has_error": trace.has_error,
                "turns": trace.num_turns,
                "output_tokens": trace.num_output_tokens,
                "metrics": trace.metrics,
                "info": trace.info,
                "tools": [tool.name for tool in trace.tools],
                "roles": [[message.role for message in branch.messages] for branch in trace.branches],
                "branches": [[branch.token_ids, branch.sampled_mask, branch.logprobs] for branch in trace.branches],
            }
            for trace in episode.traces
        ],
    }


async def main(address, decoy_url):
    config = taskset_config_type("served-tasks")(id="served-tasks", address=address, served="plays")
    duel = next(iter(load_taskset(config.model_copy(update={"served": "duel"}))))
    *tasks, endless = load_taskset(config)
    tasks.append(duel)
    client, endpoint = EnvClient(address), TrainClientConfig(base_url=decoy_url, api_key_var="NO_KEY")
    await client.wait_for_server_startup()

    def run(task):
        extra = {"top_k": -1, "min_p": 0.0, "return_token_ids": True, "cache_salt": f"salt-{task.data.idx}"}
        sampling = SamplingConfig(temperature=0.7, max_completion_tokens=99, logprobs=True, extra_body=extra)
        return client.run(endpoint, "stand-in", sampling, task.data.model_dump(mode="json"))

    hanging = asyncio.create_task(run(endless))
    episodes = await asyncio.gather(*map(run, tasks))
    for episode in episodes:
        episode.to_record()
    print(json.dumps([summary(*pair) for pair in zip(episodes, tasks, strict=False)]), flush=True)
    await asyncio.to_thread(sys.stdin.readline)
    hanging.cancel()
    await asyncio.to_thread(sys.stdin.readline)
    await client.close()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
