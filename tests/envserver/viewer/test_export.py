"""`envserver export`, read back by `datasets` and by TRL."""

import json

import pytest

from envserver import ConfigError
from envserver._cli.commands.export import COMMAND
from envserver._cli.parsing.settings import read_settings
from envserver.protocol.output import Turn, Usage
from tests.envserver.viewer.errands import MARKUP
from tests.envserver.viewer.runs import line, training_lines, write_run
from tests.support.embedded import write_tiny_model


def export(run, output, *flags):
    COMMAND.run(read_settings(COMMAND, [str(run), "-o", str(output), *flags], {}))
    return output


def exported(run, folder, *flags):
    return [json.loads(text) for text in export(run, folder / "out/chats.jsonl", *flags).read_bytes().splitlines()]


def load(path):
    import datasets

    kind = "parquet" if path.suffix == ".parquet" else "json"
    small = {"chunksize": 2**16} if kind == "json" else {}  # as if the file were large
    return datasets.load_dataset(
        kind, data_files=str(path), split="train", cache_dir=str(path.parent / "cache"), **small
    )


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)


@pytest.fixture
def tool_run(tmp_path):
    """Two rollouts whose calls and tools have different keys, after many that have none."""

    def rollout(number, arguments):
        call = {"id": "c", "type": "function", "function": {"name": "t4", "arguments": json.dumps(arguments)}}
        reply = {"role": "assistant", "content": None, "tool_calls": [call]} if arguments else {"role": "assistant"}
        schema = {"type": "function", "function": {"name": "t4", "parameters": dict.fromkeys(arguments, "t1")}}
        said = {"prompt": [{"role": "user", "content": "t5 12"}], "completion": [reply, {"role": "tool"}]}
        turns = [Turn("stop", Usage(), 1)]
        return line(number, reward=1, trajectory=turns, oai_tools=[schema] if arguments else None, **said)

    (tmp_path / "run").mkdir()
    return write_run(tmp_path / "run", map(rollout, range(1202), [{}] * 1200 + [{"t6": 7}, {"t8": "9", "t6": ["t9"]}]))


@pytest.mark.parametrize("name", ["chats.jsonl", "chats.parquet"])
def test_datasets_reads_each_call_as_it_was_made(tool_run, tmp_path, name):
    *_, first, second = rows = sorted(
        load(export(tool_run, tmp_path / name)), key=lambda row: int(row["rollout_id"][1:])
    )
    assert (len(rows), rows[0]["messages"][0]) == (1202, {"role": "user", "content": "t5 12"})
    calls = [row["messages"][-1]["tool_calls"][0]["function"]["arguments"] for row in (first, second)]
    assert calls == [{"t6": 7}, {"t8": "9", "t6": ["t9"]}]
    assert json.loads(first["tools"])[0]["function"]["parameters"] == {"t6": "t1"}


@pytest.mark.trainers
@pytest.mark.parametrize("name", ["chats.jsonl", "chats.parquet"])
def test_trl_trains_on_it(tool_run, tmp_path, name):
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
    from trl import SFTConfig, SFTTrainer

    folder = write_tiny_model(tmp_path, {"intermediate_size": 16, "tie_word_embeddings": False})
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), eos_token="t2", pad_token="t0")
    tokenizer.chat_template = (
        "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}{% for message in messages %}t3 "
        "{% for call in message.tool_calls or [] %}{{ call.function.arguments | join(' ') }} {% endfor %}{% endfor %}"
    )
    settings = SFTConfig(str(tmp_path / "out"), max_steps=2, use_cpu=True, bf16=False, report_to=[], save_strategy="no")
    model, rows = AutoModelForCausalLM.from_pretrained(folder), load(export(tool_run, tmp_path / name))
    trainer = SFTTrainer(model, settings, train_dataset=rows, processing_class=tokenizer)
    assert sorted(row["input_ids"] for row in trainer.train_dataset)[-3:] == [[3, 3], [4, 3, 3, 6], [4, 3, 3, 8, 6]]
    assert trainer.train().training_loss > 0


def test_each_thread_is_a_row_and_failed_and_truncated_rollouts_are_none(evaluated, tmp_path):
    rows = exported(evaluated, tmp_path)
    assert sorted(row["example_id"] for row in rows) == [0] * 3 + [1] * 3 + [2] * 6
    first, second = [row["messages"] for row in rows if row["example_id"] == 2][:2]
    assert (first[1]["reasoning_content"], second[-1]["content"]) == ("I need a picture.", "4")
    assert first[1]["tool_calls"][0]["function"] == {"name": "photograph", "arguments": {"subject": MARKUP}}


@pytest.mark.parametrize(
    ("flags", "chosen"),
    [
        ("--text trick --within replies --max-version 2", [("sums", 2, 2)] * 2),
        ("--min-reward 1 --best 1", [("sums", 0, 3), ("sums", 2, 3), ("sums", 3, 3)]),
        ("--taskset words --min-version 3 --truncated", [("words", 0, 3)] * 2),
        ("--metric effort --max-metric 0 --max-reward 0", [("sums", task, 0) for task in (1, 2, 3)]),
    ],
)
def test_choices(tmp_path, flags, chosen):
    rows = exported(write_run(tmp_path, training_lines()), tmp_path, *flags.split())
    assert [(row["taskset"], row["example_id"], row["policy_version"]) for row in rows] == chosen


def test_a_loser_is_never_exported_on_the_winners_reward(duels, tmp_path):
    with pytest.raises(ConfigError, match="choose one with --agent: a, b"):
        exported(duels[0], tmp_path, "--min-reward", "1")
    (row,) = exported(duels[0], tmp_path, "--min-reward", "1", "--agent", "a")
    assert ([message["content"] for message in row["messages"]], row["reward"]) == (["a open", "3"], 1)


@pytest.mark.parametrize(
    ("name", "flags", "said"),
    [
        ("a.csv", "", "must end in .jsonl or .parquet"),
        ("results.jsonl", "", "exists"),
        ("a.jsonl", "--taskset sum", "it has sums, words"),
        ("a.jsonl", "--min-metric 1", "goes with"),
        ("a.jsonl", "--min-reward 2", "none of the 42 rollouts"),
    ],
)
def test_refusals(tmp_path, name, flags, said):
    with pytest.raises(ConfigError, match=said):
        export(write_run(tmp_path, training_lines()), tmp_path / name, *flags.split())
    assert len(list(tmp_path.iterdir())) == 2
