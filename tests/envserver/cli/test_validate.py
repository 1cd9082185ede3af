import sys
from functools import partial

import pytest

from envserver import Harness, HarnessConfig, Sandbox, Task, Taskset, TasksetConfig, Toolset, User, group_reward, reward
from envserver._cli import main
from envserver.workers.running import tampering
from tests.docs.manual import example
from tests.support.rollouts import name_of


class Echo(Taskset[Task, TasksetConfig]):
    def load_tasks(self):
        return [Task(prompt="Say it.", answer=str(number)) for number in range(3)]

    def gold_reply(self, task):
        return task.answer

    @reward
    async def right(self, task, rollout):
        return rollout.reply == task.answer


@pytest.fixture
def validate(capsys, monkeypatch):
    monkeypatch.setattr("envserver.workers.logs.configure", lambda: None)
    # A second process cannot import a class that a test defines.
    monkeypatch.setattr("envserver._cli.commands.validate._check_repeatable", lambda *_: None)
    monkeypatch.setattr(sys, "path", [*sys.path])

    def run(taskset, *flags):
        status = main(["validate", name_of(taskset), *flags])
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    return run


def test_the_command_checks_the_first_rows_of_a_file(cli):
    (cli.folder / "sums.csv").write_text("question,answer\n1+1,2\n2+2,4\n3+3,6\n")
    assert cli.output("validate", "gsm8k", "--taskset.data", "sums.csv", "-n", "2").splitlines() == [
        "gsm8k",
        "2 of 2 gold answers score full marks",
        "2 of 2 empty answers score less than full marks",
        "8 of 8 shortcuts score less than full marks",
    ]


def test_a_wrong_gold_answer_and_a_rewarded_empty_one_are_named(validate):
    class Broken(Echo):
        async def right(self, task, rollout):
            return {"0": rollout.reply == "0", "1": 0.5, "2": 1.0}[task.answer]

    status, text = validate(Broken)
    assert status == 1
    assert "2 of 3 gold" in text and "2 of 3 empty" in text
    assert "task 1, gold answer: scored 0.5 of 1\ntask 2, empty answer: scored 1\n" in text


def test_full_marks_follow_the_weights(validate):
    class Weighted(Echo):
        @reward(0.1)
        async def short(self, task, rollout):
            return True

        @reward(-1)
        async def rude(self, task, rollout):
            return task.answer == "2"

    status, text = validate(Weighted)
    assert status == 1
    assert (
        "2 of 3 gold" in text
        and "3 of 3 empty" in text
        and "task 2, gold answer: scored 0.1 of 1.1 (rude gave 1)" in text
    )


def test_an_unscored_rollout_is_a_failure(validate):
    class Fragile(Echo):
        async def right(self, task, rollout):
            return int(rollout.reply) == int(task.answer)

    status, text = validate(Fragile, "-n", "1")
    assert status == 1
    assert "task 0, empty answer: ScoringError in score: right raised ValueError" in text


def test_no_gold_is_said_plainly(validate):
    class NoGold(Echo):
        gold_reply = Taskset.gold_reply

    class SomeGold(Echo):
        def gold_reply(self, task):
            if task.answer == "1":
                raise NotImplementedError
            return task.answer

    status, text = validate(NoGold)
    assert status == 2 and "offers no gold answer" in text and "3 of 3 empty" in text
    status, text = validate(SomeGold)
    assert status == 0 and "2 of 2 gold answers score full marks; 1 of the tasks offer none" in text


class Vault(Toolset):
    async def open(self, door: int) -> str:
        """Open a door."""
        return f"key {door}"


class Doorman(User):
    async def respond(self, rollout):
        rollout.info.setdefault("heard", []).append(rollout.reply)
        return "And again?" if len(rollout.info["heard"]) < 2 else None


def test_solve_uses_tools_the_user_and_the_runtime(validate):
    class Agentic(Echo):
        toolsets, user, sandbox = (Vault,), Doorman, Sandbox()

        async def solve(self, task, player):
            await (await player.rollout.runtime()).run("touch done")
            said = await player.call("open", {"door": int(task.answer)})
            while True:
                said = await player.say(said)

        async def right(self, task, rollout):
            touched = await (await rollout.runtime()).run("test -f done")
            return touched.exit_code == 0 and rollout.info["heard"] == [f"key {task.answer}", "And again?"]

    status, text = validate(Agentic, "-n", "2")
    assert (status, "2 of 2 gold" in text, "2 of 2 empty" in text) == (0, True, True)


def test_a_user_who_never_gives_up_is_cut_off(validate):
    class Stubborn(User):
        async def respond(self, rollout):
            return None if rollout.reply else "Well?"

    class Asked(Echo):
        user = Stubborn

    assert validate(Asked, "-n", "1")[0] == 0


def test_a_crash_in_solve_is_reported(validate):
    class Crashing(Echo):
        async def solve(self, task, player):
            raise KeyError("lost")

    status, text = validate(Crashing, "-n", "1")
    assert status == 1 and "gold answer: TasksetError in run: solve raised KeyError: 'lost'" in text


def test_with_group_rewards_alone_gold_must_beat_empty(validate):
    class Ranked(Echo):
        right = None

        @group_reward
        async def longest(self, task, rollouts):
            return [len(rollout.reply) * int(task.answer) for rollout in rollouts]

    status, text = validate(Ranked)
    assert status == 1 and "2 of 3 gold" in text and "task 0, gold answer: scored 0, no more than" in text
    assert "prose: paid on 3 of 3 tasks, such as task 0: scored 0, no less than the gold answer" in text


def test_shortcuts_that_are_paid_are_named_and_fail_only_when_asked(validate):
    class Lenient(Echo):
        async def right(self, task, rollout):
            return task.answer in rollout.reply

    status, text = validate(Lenient)
    assert status == 0 and "6 of 12 shortcuts score less" in text
    assert "  many answers at once: paid on 3 of 3 tasks, such as task 0: scored 1\n" in text
    assert "  answer inside reasoning: paid on 3 of 3" in text and "prose" not in text
    assert validate(Lenient, "--fail-on-shortcuts")[0] == 1
    assert validate(Echo, "--fail-on-shortcuts")[0] == 0
    assert "paid on 1 of 1" in validate(Lenient, "--shortcut-tasks", "1")[1]
    assert "shortcuts" not in validate(Lenient, "--shortcut-tasks", "0")[1]


def test_a_shortcut_that_is_unscored_or_partly_paid_is_named(validate):
    class Fragile(Echo):
        async def right(self, task, rollout):
            return int(rollout.reply or -1) == int(task.answer)

    class Wordy(Echo):
        @reward(0.5)
        async def spoke(self, task, rollout):
            return bool(rollout.reply)

    status, text = validate(Fragile)
    assert status == 0 and "prose: unscored on 3 of 3 tasks, such as task 0: ScoringError in score" in text
    assert validate(Fragile, "--fail-on-shortcuts")[0] == 1
    status, text = validate(Wordy, "--fail-on-shortcuts")
    assert status == 0 and "prose: partly paid on 3 of 3 tasks, such as task 0: scored 0.5 (spoke gave 1)" in text


def test_a_taskset_adds_shortcuts_and_exempts_tasks(validate):
    class Refusing(Echo):
        def shortcuts(self, task):
            return {"empty": None} if task.answer == "2" else {"flattery": "Please?", "prose": None, "plea": self.plead}

        async def plead(self, task, player):
            if task.answer == "0":
                raise NotImplementedError
            await player.say("Please?")

        async def right(self, task, rollout):
            return task.answer == "2" or rollout.reply in (task.answer, "Please?") or "good question" in rollout.reply

    status, text = validate(Refusing)
    assert status == 0 and "2 of 2 empty answers score less than full marks; 1 of the tasks are exempt" in text
    assert "flattery: paid on 2 of 2" in text and "plea: paid on 1 of 1" in text and "prose" not in text


def test_the_gold_answer_is_also_played_on_a_tasksets_variants(validate):
    class Varied(Echo):
        def variants(self, task):
            return {"when checked twice": task.model_copy(update={"info": {"twice": True}})}

        async def right(self, task, rollout):
            return rollout.reply == task.answer and not (task.info and task.answer == "1")

    status, text = validate(Varied)
    assert status == 0 and "2 of 3 gold answers also score full marks when checked twice\n  task 1: scored 0" in text


def test_a_hook_that_raises_is_an_error(validate):
    class Broken(Echo):
        def shortcuts(self, task):
            raise KeyError("lost")

    status, text = validate(Broken)
    assert status == 1 and "shortcuts failed: KeyError: 'lost'" in text


def test_a_sandbox_is_tampered_with_only_if_it_isolates(validate, monkeypatch):
    class Tested(Echo):
        harness = "bash"

        async def right(self, task, rollout):
            return rollout.reply == task.answer or not (await (await rollout.runtime()).run("test -f forged")).exit_code

    harmless = {"forgery": partial(tampering._tamper, "touch forged")}
    monkeypatch.setattr("envserver.workers.running.validation.TAMPERINGS", harmless)
    assert "forgery: paid on 1 of 1" in validate(Tested, "-n", "1", "--runtime", "sandbox")[1]
    assert "3 of 3 shortcuts score less" in validate(Tested, "-n", "1", "--runtime", "subprocess")[1]


def test_nothing_to_check_is_refused(validate):
    status, text = validate(Echo, "-n", "0")
    assert status == 1 and "has no tasks to check" in text


DRAWS = """\
import random
from envserver import Task, Taskset, reward
seeded = random.Random(0)
class Draws(Taskset):
    def load_tasks(self):
        return [Task(prompt="Say it.", answer=str(answer)) for answer in ANSWERS]
    def gold_reply(self, task):
        return task.answer
    @reward
    async def right(self, task, rollout):
        return rollout.reply == task.answer
"""


@pytest.mark.parametrize("answers", ["[random.random()]", "set('abcdefghijklmnopqrstuvwxyz')"])
def test_tasks_that_a_second_worker_would_not_share_are_refused(cli, answers):
    (cli.folder / "draws.py").write_text(DRAWS.replace("ANSWERS", answers))
    assert "draws gave other tasks" in cli.error("validate", "draws", env={"PYTHONHASHSEED": "random"})


def test_a_generator_that_is_seeded_on_import_is_repeatable(cli):
    (cli.folder / "draws.py").write_text(DRAWS.replace("ANSWERS", "[seeded.random()]"))
    assert "1 of 1 gold" in cli.output("validate", "draws")


@pytest.mark.parametrize(
    ("answers", "place"),
    [
        ("[1 / 0]", "(draws.py:6)"),
        ("[random.randint(0, -1)]", "(draws.py:6, raised in random.py:"),
        ("[Task(promt='')]", "(draws.py:6, raised in main.py:"),
        ("[1 1]", "(draws.py:6)"),
    ],
)
def test_an_error_names_the_authors_line(cli, answers, place):
    (cli.folder / "draws.py").write_text(DRAWS.replace("ANSWERS", answers))
    assert place in cli.error("validate", "draws.py")


def test_with_several_agents_it_checks_only_that_rollouts_are_scored(validate):
    class Turns(Harness[HarnessConfig]):
        async def run(self, episode):
            for name in Duel.agents:
                await episode.agent(name).complete(episode.messages)

    class Duel(Echo):
        agents = ("policy", "rival")
        harness = name_of(Turns)

        async def right(self, task, rollout):
            return {"policy": 1.0, "rival": -1.0}

    status, text = validate(Duel, "-n", "1")
    assert status == 0 and "5 of 5 rollouts are scored; with several agents" in text


def test_the_manuals_example_of_shortcuts(validate):
    class Refund(Task):
        should_refuse: bool

    names = {}
    exec(example("validating.md", "def shortcuts"), names)

    class Refunds(Echo):
        shortcuts = names["shortcuts"]

        def load_tasks(self):
            return [Refund(prompt="Refund me.", answer="Done.", should_refuse=refuse) for refuse in (False, True)]

        async def refund_everything(self, task, player):
            await player.say("Done.")

    status, text = validate(Refunds)
    assert status == 0 and "1 of the tasks are exempt" in text and "refund everything: paid on 1 of 1" in text
