"""Runs NeMo Gym's servers and GEM's games through `envserver eval`, and some of them through their own loops too."""

import argparse
import json
import sys

from benchmarks.published import peers
from benchmarks.published.cases import Case, enter_loopback_namespace, print_table, run_peer
from envserver.tasksets._published import nemo_host
from envserver.tasksets._published.child import Child

_SERVERS = """arc_agi blackjack bunsenbench_chemistry_mcq calendar circle_click circle_count citation_if
equivalence_rule example_multi_step example_multi_turn_gymnasium example_session_state_mgmt example_single_tool_call
example_tool_call_multireward generative_reward_model graphwalks grl_tetris gui_coordinate hotpotqa_qa
imo_gradingbench indirect_prompt_injection lc_niah math_advanced_calculations math_proof_judgement mcqa mrcr
openair_congestion proof_genselect ragtruth ruler spartqa string_match workplace_assistant xlam_fc"""
"""Those that need no download, no second server and no package beyond nemo-gym and gymnasium."""
_SERVER_SCRIPTS = {
    "mcqa": ([r"\boxed{B}"], [r"\boxed{A}"]),
    "example_multi_step": tuple(
        [("extract_synonym_values", {"synonym_values": v}), "Done."] for v in ([711, 407], [1])
    ),
    "example_multi_turn_gymnasium": (["Paris", "Two million", "The Eiffel Tower"], ["Paris", "Few", "Big Ben"]),
    "example_session_state_mgmt": tuple([("increment_counter", {"count": count}), "Done."] for count in (3, 4)),
    "grl_tetris": tuple([f"<action>{way}</action>" for way in ways] for ways in (["Left", "Down"], ["Down"])),
}
_MOVES = {
    "GuessTheNumber": ["5", "8", "6", "7"],
    "TowerofHanoi": ["A C", "A B", "C B", "A C", "B A", "B C", "A C"],
    "Game2048": ["up", "left", "down", "right"],
    "Minesweeper": [f"reveal {row} {column}" for row in range(5) for column in range(5)],
    "Mastermind": ["1 2", "3 4", "5 6"],
    "FifteenPuzzle": ["up", "left", "down", "right"],
    "Sudoku": [f"{row} {column} {digit}" for row in (1, 2) for column in (1, 2, 3, 4) for digit in (1, 2, 3, 4)],
    "Sokoban": ["up", "left", "down", "right"],
    "Crosswords": ["0 0 a", "1 1 e"],
}
_GEM_LOOP = """
import gem, itertools, json, sys
def play(script):
    env, total = gem.make(sys.argv[1]), 0
    env.reset(seed=0)
    for action in itertools.cycle(script):
        _, reward, terminated, truncated, _ = env.step(action)
        total += reward
        if terminated or truncated:
            return total
print(json.dumps([play(script) for script in json.loads(sys.argv[2])]))
"""


def _gem_loop(case: Case) -> list[float]:
    return run_peer(peers.GAMES / "bin/python", "-c", _GEM_LOOP, case.name, json.dumps(case.scripts))


def _nemo_loop(case: Case) -> list[float]:
    server = Child(nemo_host.__name__, peers.NEMO, {"server": case.name, "config": None, "args": {}, "kind": None})
    job = json.dumps(server.facts | {"scripts": case.scripts})
    return run_peer(peers.NEMO / "bin/python", "-m", "benchmarks.published.nemo_agent", job)


def cases() -> list[Case]:
    found = []
    for game, moves in _MOVES.items():
        name, scripts = f"game:{game}-v0-easy", ([rf"\boxed{{{move}}}" for move in moves], ["No idea."])
        found.append(Case("gym", name, ["--taskset.env", name, "--taskset.venv", peers.GAMES], scripts, _gem_loop))
    for name in _SERVERS.split():
        flags, scripts = ["--taskset.server", name, "--taskset.venv", peers.NEMO], _SERVER_SCRIPTS.get(name, ())
        found.append(Case("nemo-gym", name, flags, scripts, _nemo_loop if scripts else None))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run only those whose names contain one of these")
    parser.add_argument("--jobs", type=int, default=2, help="how many run at once")
    args = parser.parse_args()
    peers.install()
    enter_loopback_namespace()
    chosen = [case for case in cases() if not args.names or any(name in case.name for name in args.names)]
    sys.exit(not print_table(chosen, args.jobs))


if __name__ == "__main__":
    main()
