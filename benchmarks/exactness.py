"""Serve every GSM8K problem to a `Client`, and check each result against the stand-in's record of that very call."""

import argparse
import itertools
import json
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.lineup import ENVSERVER_COMMAND
from benchmarks.processes import ProcessTree, clean_environment, free_port, wait_for_port
from envserver import Client, RolloutOutput
from tests.support.engine import Call, StandIn, decode


@dataclass(frozen=True)
class Problem:
    question: str
    solution: str


def read_problems(data: Path) -> list[Problem]:
    rows = [json.loads(line) for line in data.read_bytes().splitlines() if line.strip()]
    return [Problem(row["question"].strip(), row["answer"].strip()) for row in rows]


def solver(problems: list[Problem]) -> Callable[[dict], str]:
    """A script that numbers its replies, so that no two are alike, and gets every third one wrong."""
    numbers = itertools.count()

    def solve(body: dict) -> str:
        number, prompt = next(numbers), body["messages"][-1]["content"]
        solution = next(problem.solution for problem in problems if problem.question in prompt)
        return f"Attempt № {number}.\n{solution}{'7' if number % 3 == 0 else ''}"

    return solve


def serve_all(data: Path, engine: StandIn, examples: int, n: int) -> list[RolloutOutput]:
    port = free_port()
    address = f"tcp://127.0.0.1:{port}"
    argv = [ENVSERVER_COMMAND, "serve", "--taskset", "gsm8k", "--taskset.data", data.resolve()]
    argv += ["--workers", "2", "--bind", address, "--inference-url", engine.url]
    with (
        tempfile.TemporaryDirectory(prefix="bench-") as scratch,
        ProcessTree(argv, clean_environment(Path(scratch)), Path(scratch) / "envserver.log") as server,
    ):
        wait_for_port(port, server)
        with Client(address) as client:
            return list(client.rollouts(range(examples), n=n, sampling={"max_tokens": 4096}))


def differences(out: RolloutOutput, call: Call, problem: Problem) -> Iterator[str]:
    (branch,) = out.branches
    prompt = len(call.prompt_ids)
    if list(branch.token_ids) != call.prompt_ids + call.token_ids:
        yield "wrong token ids"
    if list(branch.loss_mask) != [0] * prompt + [1] * len(call.token_ids):
        yield "wrong loss mask"
    if list(branch.logprobs) != [0.0] * prompt + call.logprobs:
        yield "wrong logprobs"
    if problem.question not in decode(call.prompt_ids):
        yield "another example's call"
    if out.reward != float(decode(call.token_ids).endswith(problem.solution)):
        yield "wrong reward"


def faults(results: list[RolloutOutput], calls: list[Call], problems: list[Problem], n: int) -> Iterator[str]:
    """A result's last logprob names its call, since the stand-in never sends the same logprob twice."""
    unclaimed = {call.logprobs[-1]: call for call in calls if call.logprobs}
    for out in results:
        if out.error or len(out.branches) != 1:
            yield "an error, or not one branch"
        elif call := unclaimed.pop(out.branches[0].logprobs[-1], None):
            yield from differences(out, call, problems[out.example_id])
        else:
            yield "a result with no call of its own"
    yield from ("a call with no result" for _ in unclaimed)
    yield from ("a rollout id seen twice" for seen in Counter(out.rollout_id for out in results).values() if seen > 1)
    per_example = Counter(out.example_id for out in results)
    yield from (f"an example without {n} results" for index in range(len(problems)) if per_example[index] != n)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.exactness", description=__doc__)
    parser.add_argument("data", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("-n", type=int, default=8, help="rollouts of each problem")
    args = parser.parse_args()
    if not args.data.is_file():
        parser.error(f"no such file: {args.data}")
    problems = read_problems(args.data)
    with StandIn(solver(problems)) as engine:
        results = serve_all(args.data, engine, len(problems), args.n)
    tokens = sum(len(branch.token_ids) for out in results for branch in out.branches)
    print(f"{len(problems):,} problems x {args.n}: {len(results):,} results, {len(engine.calls):,} model calls")
    if found := Counter(faults(results, engine.calls, problems, args.n)):
        sys.exit("\n".join(f"{count:,} x {fault}" for fault, count in found.items()))
    print(f"None twice. Every reward, and the ids, masks and logprobs of all {tokens:,} tokens, are exact.")


if __name__ == "__main__":
    main()
