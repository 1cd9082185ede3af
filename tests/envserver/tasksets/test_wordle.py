import nltk
import pytest

from envserver import ConfigError
from envserver.tasksets.wordle import Wordle, WordleConfig
from tests.support.tools import play


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch):
    monkeypatch.setattr(nltk, "download", lambda *_, **__: pytest.fail("tried to download"))


@pytest.fixture
def words(tmp_path):
    (path := tmp_path / "words.txt").write_text("qapla\n")
    return path


def secrets(**options):
    return [task.answer for task in Wordle(WordleConfig.parse(options)).load_tasks()]


async def test_hints_lead_to_a_win_and_the_secret_is_never_shown(words):
    output = await play(
        "wordle", "[Apple]", "[zzzzz]", "boxes", "Not [apple]: [QAPLA]", taskset_options={"data": words}
    )
    said = [message["content"] for message in output.prompt + output.completion if message["role"] != "assistant"]
    assert output.reward == 1
    assert "A P P L E\nY X G G X" in said[2]
    assert "not an English word" in said[3]
    assert "B O X E S" in said[4]
    assert "qapla" not in str(said).lower()


async def test_a_list_of_guesses_is_one_guess_and_there_is_no_seventh(words):
    guesses = ["[crane] [qapla]", "[slate]", "[house]", "[mount]", "[brick]", "[apple]", "[qapla]"]
    output = await play("wordle", *guesses, taskset_options={"data": words})
    assert (output.reward, output.metrics["moves"], output.metrics["game_score"]) == (0, 6, 0.5)


async def test_a_guess_inside_reasoning_is_not_played(words):
    assert (await play("wordle", "<think>[qapla]", taskset_options={"data": words})).reward == 0


def test_the_default_secrets_are_seeded_and_need_no_data():
    first = secrets()
    assert len(first) == len(set(first)) > 2000
    assert "crane" in first
    assert first == secrets() != secrets(seed=1)
    assert {len(word) for word in secrets(letters=7)} == {7}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_reads_the_same_however_it_is_saved(words, encoding):
    words.write_text('# these words\r\nSLATE\r\n\r\n"crane", slate;it\'ll\ttree\n', encoding)
    assert sorted(secrets(data=words)) == ["crane", "slate"]


def test_a_list_that_cannot_be_used_is_refused(words):
    with pytest.raises(ConfigError, match="has no word of 6 letters"):
        secrets(data=words, letters=6)
    with pytest.raises(ConfigError, match=r"cannot read .*none\.txt"):
        secrets(data=words.with_name("none.txt"))


@pytest.mark.parametrize(
    ("reply", "secret", "reward"),
    [
        ("[think]", "think", 1),
        ("[THINK]", "think", 1),
        ("My guess is [THINK].", "think", 1),
        ("[THINK]Or [crane]?[/THINK][THINK]", "think", 1),
        ("[THINK] was close, so [THING]", "thing", 1),
        ("The template opened this. Not [THINK].</think>[THING]", "thing", 1),
        ("[THINK]Or [crane]?[/THINK]", "think", 0),
        ("[THINK]Or [crane]?[/THINK]", "crane", 0),
    ],
)
async def test_the_word_think_is_a_guess_unless_it_is_closed_as_a_tag(words, reply, secret, reward):
    words.write_text(secret)
    assert (await play("wordle", reply, taskset_options={"data": words})).reward == reward
