"""Multi-turn rollouts through the real server, by the default client and by the chat client.

    python -m benchmarks.multi_turn --oracle-python PYTHON [--inference-url URL]

PYTHON has torch and transformers. It runs benchmarks/oracle.py over the default client's rollouts. They are made on the
embedded model, or on an engine that serves the same one, which is then their teacher too, and the chat client
is left out.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from envserver import Episode, Harness, HarnessConfig, Rollout, Task, Taskset, TasksetConfig, reward
from envserver._evaluation.lines import from_line

TURNS = 3
MAX_TOKENS = 16
_KINDS = ("fruit", "color", "bird", "city", "river", "metal", "tree", "fish", "sport", "emoji")
_FOLLOW_UPS = ("Another one?", "Spell it.", "Say it in French.", "Is it big?", "Thanks! 🦜")


class Chats(Taskset[Task, TasksetConfig]):
    def load_tasks(self) -> list[Task]:
        return [
            Task(system_prompt="Be brief.", prompt=f"Name one {kind}.", info={"first": first})
            for kind in _KINDS
            for first in range(len(_FOLLOW_UPS))
        ]

    @reward
    async def turns(self, task: Task, rollout: Rollout) -> float:
        return rollout.turns / TURNS


class Persistent(Harness[HarnessConfig]):
    """Goes on after a reply that was cut short too, which is the harder case for a bridge."""

    async def run(self, episode: Episode) -> None:
        messages = episode.messages
        for turn in range(TURNS):
            reply = await episode.session.complete(messages)
            follow_up = _FOLLOW_UPS[(episode.task.info["first"] + turn) % len(_FOLLOW_UPS)]
            messages += [reply.message, {"role": "user", "content": follow_up}]


def evaluate(client: str, folder: Path, further: dict[str, str]) -> list[dict]:
    flags = {
        "--harness": f"{__file__}:Persistent",
        "--sampling.max-tokens": MAX_TOKENS,
        "--workers": 1,
        "--num-tasks": -1,
        "--rollouts": 2,
        "--output": folder,
    }
    words = [str(word) for flag in (flags | further).items() for word in flag]
    command = [sys.executable, "-m", "envserver", "eval", f"{__file__}:Chats", *words]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    rows = [json.loads(line) for line in (folder / "results.jsonl").read_bytes().splitlines()]
    if any(row["reward"] != 1 for row in rows):
        sys.exit(f"a rollout by the {client} client failed, or did not take {TURNS} turns")
    return rows


def report(client: str, rows: list[dict]) -> int:
    """Returns how many rollouts forked."""
    forked = sum(len(row["branches"]) > 1 for row in rows)
    drifts = sum(row["metrics"]["drifts"] for row in rows)
    cut = sum(turn["finish_reason"] == "length" for row in rows for turn in row["trajectory"])
    print(
        f"{client:6}  {forked} of {len(rows)} rollouts forked; {drifts:g} of {len(rows) * (TURNS - 1)} later turns "
        f"drifted; {cut} of {len(rows) * TURNS} replies were cut at {MAX_TOKENS} tokens",
        flush=True,
    )
    return forked


def write_for_oracle(results: Path, target: Path) -> None:
    """Copy a run's branches, with the teacher's logprobs as numbers: a saved run has them in base64."""
    with target.open("w") as file:
        for line in results.read_bytes().splitlines():
            pairs = zip(json.loads(line)["branches"], from_line(line).branches, strict=True)
            branches = [saved | {name: rows.tolist() for name, rows in read.arrays.items()} for saved, read in pairs]
            print(json.dumps({"branches": branches}), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--oracle-python", required=True)
    parser.add_argument("--output", type=Path, help="keep both runs in this folder")
    parser.add_argument("--inference-url", help="vLLM or SGLang, serving the embedded model's weights in float32")
    flags = parser.parse_args()
    url = flags.inference_url
    engine = {"--inference-url": url, "--teachers.same.inference-url": url, "--sampling.teacher": "same"}
    with tempfile.TemporaryDirectory() as scratch:
        folder = flags.output or Path(scratch)
        if report("auto", evaluate("auto", folder / "auto", engine if url else {})):
            sys.exit("the default client should give one branch for each rollout")
        if not url:
            report("chat", evaluate("chat", folder / "chat", {"--inference.client": "chat"}))
        write_for_oracle(folder / "auto" / "results.jsonl", branches := folder / "branches.jsonl")
        oracle = Path(__file__).with_name("oracle.py")
        sys.exit(subprocess.run([flags.oracle_python, oracle, branches]).returncode)


if __name__ == "__main__":
    main()
