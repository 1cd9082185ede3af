import asyncio
import random
import re
import sys

import nltk
import pytest

from envserver import ConfigError
from envserver.tasksets._games import arena
from envserver.tasksets.textarena import _move
from tests.support.engine import StandIn
from tests.support.rollouts import worker
from tests.support.tools import play


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch, tmp_path):
    monkeypatch.setattr(nltk, "download", lambda *_, **__: pytest.fail("tried to download"))
    monkeypatch.setattr(nltk.data, "path", [str(tmp_path)])
    yield
    nltk.corpus.words._unload()  # it remembers the folder in which it was found


def heard(output):
    return [message["content"] for message in output.prompt + output.completion if message["role"] == "user"]


def bisect(body):
    low, high = map(int, re.search(r"between (\d+) and (\d+)", body["messages"][1]["content"]).groups())
    for message in body["messages"][3::2]:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if "higher" in message["content"] else (low, middle - 1)
    return f"<think>Not [{high}].</think>It is in [{low}, {high}], so I guess [{(low + high) // 2}]."


async def test_a_good_player_wins_and_hears_each_thing_once():
    with StandIn(bisect) as engine:
        async with worker("textarena", engine.url) as run:
            played = [(await run(number))[0] for number in range(8)]
    assert {output.reward for output in played} == {1}
    assert len({output.completion[-1]["content"] for output in played}) > 3
    for output in played:
        assert len(output.branches) == 1
        assert all(re.fullmatch(r"The target number is \w+\.", text) for text in heard(output)[1:])


async def test_games_that_draw_as_they_go_are_the_same_alone_and_side_by_side():
    def stand(body):
        random.seed()
        return "[Stand]"

    with StandIn(stand) as engine:
        async with worker("textarena", engine.url, {"game": "Blackjack-v0"}) as run:
            alone = [heard((await run(number))[0]) for number in range(4)]
            groups = await asyncio.gather(*(run(number, n=3) for number in range(4)))
    assert len(set(map(str, alone))) == 4
    assert [[heard(output) for output in group] for group in groups] == [[messages] * 3 for messages in alone]


GAMES = """2048-v0 Blackjack-v0 Countdown-v0 Crosswords-v0 Cryptarithm-v0 FrozenLake-v0 GuessTheNumber-v0 LightsOut-v0
LogicPuzzle-v0 Mastermind-v0 Minesweeper-v0 PegJump-v0 RushHour-v0 Secretary-v0 Set-v0 Slitherlink-v0 Sokoban-v0
Sudoku-v0 ThreeCardMonte-v0 TowerOfHanoi-v0"""


@pytest.mark.parametrize("name", GAMES.split())
def test_a_game_repeats_leaves_the_process_alone_and_pays_nothing_for_a_forfeit(name, capsys):
    build, before = arena.registered(name), random.getstate()
    game, again = arena.Game(build, 1), arena.Game(build, 1)
    assert game.news() == again.news() != ""
    assert [game.play("[]"), game.play("[]")] == [False, True]
    assert game.result()[0] == 0
    assert random.getstate() == before
    assert not capsys.readouterr().out


async def test_a_lost_game_is_0_unless_partial_credit_is_asked_for():
    moves = [f"[{guess}]" for guess in range(1, 30)]
    options = {"game": "GuessTheNumber-v0-hardcore"}
    strict = await play("textarena", *moves, taskset_options=options)
    lenient = await play("textarena", *moves, taskset_options=options | {"partial_credit": True})
    assert 0 == strict.reward < strict.metrics["game_score"] == lenient.reward < 1


async def test_a_move_that_crashes_the_game_loses_it(monkeypatch):
    monkeypatch.setattr(arena.Game, "play", lambda self, move: int(move))
    output = await play("textarena", "[1]")
    assert (output.reward, output.error) == (0, None)
    assert "crashed" in output.info["outcome"]


async def test_a_word_game_reads_local_nltk_data_and_cannot_go_on_for_ever(tmp_path):
    (folder := tmp_path / "corpora" / "words").mkdir(parents=True)
    (folder / "en-basic").write_text("garden\n")
    options = {"game": "Hangman-v0", "max_moves": 3}
    assert (await play("textarena", "[a]", "[garden]", taskset_options=options)).reward == 1
    output = await play("textarena", *["[carpet]"] * 3, "[garden]", taskset_options=options)
    assert (output.reward, output.info["outcome"]) == (0, "Too many moves.")


@pytest.mark.parametrize(
    ("game", "message"),
    [
        ("Wordle-v0", "needs NLTK's data.*python -m nltk.downloader"),
        ("sudoku", "no game 'sudoku'; did you mean 'Sudoku-v0'"),
        ("Chess-v0", "not a single-player game"),
        ("TwentyQuestions-v0", "paid model"),
    ],
)
async def test_a_game_that_cannot_work_is_refused(game, message):
    with pytest.raises(ConfigError, match=message):
        await play("textarena", taskset_options={"game": game})


@pytest.mark.parametrize(
    ("taskset", "module", "package", "extra"),
    [
        ("textarena", "_games.arena", "textarena", "textarena"),
        ("wordle", "_games.arena", "textarena", "textarena"),
        ("reasoning-gym", "_games.reasoning_gym", "reasoning_gym.factory", "reasoning-gym"),
    ],
)
async def test_a_missing_extra_is_named(monkeypatch, taskset, module, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"envserver.tasksets.{module}", raising=False)
    monkeypatch.delattr(f"envserver.tasksets.{module}", raising=False)
    with pytest.raises(ConfigError, match=rf"cannot import {package}\S*\): pip install 'envserver\[{extra}\]'"):
        await play(taskset)


@pytest.mark.parametrize(
    ("reply", "move"),
    [
        ("[crane] gave one green. Now **[ slate ]**!", "[slate]"),
        ("[**slate**]", "[slate]"),
        ("slate.", "[slate]"),
        ("Not [A B]. Then: [A C], [A B]\n[C B]", "[A C] [A B] [C B]"),
        ("", "[]"),
    ],
)
def test_the_move_is_the_last_thing_in_brackets(reply, move):
    assert _move(reply) == move
