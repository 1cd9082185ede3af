"""Self-play with a reward for each agent, on a CPU. From the repository's root, with torch and transformers installed:

envserver model &
envserver serve --config examples/nim.toml &
python examples/self_play.py
"""

import statistics

import torch
from grpo import LEARNING_RATE, SAMPLING, load_policy, parse_flags, sampled_logprobs, send_weights

from envserver import Client, RolloutOutput, to_arrays

GAMES_PER_PILE = 12
TEST_GAMES_PER_SEAT_AND_PILE = 25


def main() -> None:
    flags = parse_flags(steps=30)
    with Client(flags.server, connect_timeout=600) as client:
        model = load_policy(client.info().endpoint.model)
        optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], LEARNING_RATE)
        for step in range(flags.steps + 1):
            send_weights(model, step, flags.model_url)
            client.set_policy_version(step)
            if step % 10 == 0 or step == flags.steps:
                evaluate(client, step)
            if step < flags.steps:
                update(model, optimizer, play(client, "self-play", GAMES_PER_PILE))


def play(client: Client, taskset: str, n: int) -> list[RolloutOutput]:
    piles = range(client.info().tasksets[taskset].size)
    return [game for game in client.rollouts(piles, n, taskset=taskset, sampling=SAMPLING) if game.rewards]


def update(model: torch.nn.Module, optimizer: torch.optim.Optimizer, games: list[RolloutOutput]) -> None:
    batch = to_arrays(games)
    sampled = torch.from_numpy(batch.loss_mask)
    ids = torch.from_numpy(batch.token_ids)
    rewards = torch.from_numpy(batch.reward)[sampled]  # each move's own player's
    # A move's baseline is the mean reward of the moves that were made from the same pile.
    _, pile = ids[:, :-1].unique(dim=0, return_inverse=True)
    advantages = rewards - (pile.bincount(rewards) / pile.bincount())[pile]
    (-(advantages * sampled_logprobs(model, ids, sampled)).mean()).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def evaluate(client: Client, step: int) -> None:
    games = play(client, "against-random", TEST_GAMES_PER_SEAT_AND_PILE)
    wins = [reward for game in games for reward in game.rewards.values()]
    error = statistics.stdev(wins) / len(wins) ** 0.5
    print(f"step {step:3}  wins against a random player {statistics.fmean(wins):.3f} ± {error:.3f}", flush=True)


if __name__ == "__main__":
    main()
