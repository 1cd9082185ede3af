import re
import shlex
from pathlib import Path

import pytest

from envserver._cli.commands import COMMANDS, load
from envserver._cli.commands.eval_settings import EMBEDDED_MAX_TOKENS, SamplingOptions
from envserver._cli.parsing.fields import flags, resolve
from envserver._cli.parsing.help import command_help
from envserver._cli.parsing.settings import read_settings
from envserver.protocol.request import Sampling
from envserver.workers.errors import ConfigError

DOCS = Path(__file__).parents[3] / "docs" / "reference"


def read(line, **environ):
    name, *words = shlex.split(line)
    return read_settings(load(name), words, environ)


@pytest.fixture
def toml(tmp_path):
    def write(content):
        path = tmp_path / "settings.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def test_flags_beat_variables_which_beat_the_file(toml):
    path = toml("taskset = 't'\n[timeout]\nsetup = 1\nrollout = 1\nscore = 1")
    variables = {"ENVSERVER_TIMEOUT__ROLLOUT": "2", "ENVSERVER_TIMEOUT__SCORE": "2", "ENVSERVER_CONFIG": str(path)}
    timeout = read("serve --timeout.score 3", **variables).timeout
    assert (timeout.setup, timeout.rollout, timeout.score, timeout.finalize) == (1, 2, 3, 600)


@pytest.mark.parametrize("flag", ["--retries.model.max-retries 7", "--retries.model.max_retries=7"])
def test_spellings_of_a_flag(flag):
    assert read(f"serve --taskset t {flag}").retries.model.max_retries == 7


@pytest.mark.parametrize(
    ("line", "expected"),
    [("-n -1 -s t", (-1, True)), ("t -n5 --shuffle false", (5, False)), ("--shuffle=yes -n=0 t", (0, True))],
)
def test_short_flags_booleans_and_the_argument(line, expected):
    settings = read(f"eval {line}")
    assert (settings.taskset.name, settings.num_tasks, settings.shuffle) == ("t", *expected)


def test_a_plugins_name_and_options_merge_across_layers(toml):
    path = toml("[taskset]\nname = 'a'\nmax-words = 1\ndata = 'f'")
    settings = read(f"serve --config {path} --taskset.streaming --taskset.max_words 2", ENVSERVER_TASKSET="b")
    assert settings.taskset.name == "b"
    assert settings.taskset.options == {"max_words": "2", "data": "f", "streaming": "true"}


def test_labels_keep_their_spelling(toml):
    path = toml("[tasksets]\nHeld-Out = 'gsm8k'\n[tasksets.reverse-text]")
    line = (
        f"serve --config {path} --tasksets.my_train.data F --tasksets.my_train gsm8k --tasksets.my_train.harness bash"
    )
    tasksets = read(line, ENVSERVER_TASKSETS__HELD_OUT__DATA="G").for_workers().tasksets
    assert {label: (choice.name, choice.options) for label, choice in tasksets.items()} == {
        "Held-Out": ("gsm8k", {"data": "G"}),
        "reverse-text": ("reverse-text", {}),
        "my_train": ("gsm8k", {"data": "F"}),
    }
    assert tasksets["my_train"].harness.name == "bash"


def test_values_of_every_shape(toml):
    path = toml("limits.max-turns = 3\n[sampling.extra-body]\nkept = '1'")
    settings = read(
        f"eval t --config {path} --limits.max-turns none -C a,b --taskset.prompt '- be brief' --taskset.x=--y "
        """--sampling.extra-body '{"a": {"b": 1}}' --sampling.extra-body.a.Think false --harness.env.MY-VAR 1"""
    )
    assert settings.limits.max_turns is None
    assert settings.state_columns == ("a", "b")
    assert settings.taskset.options == {"prompt": "- be brief", "x": "--y"}
    assert settings.sampling.extra_body == {"kept": "1", "a": {"b": 1, "Think": False}}
    assert settings.harness.options == {"env": {"MY-VAR": "1"}}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve t --timeout.rolout 1", "did you mean --timeout.rollout?"),
        ("serve t --timout.rollout 1", "did you mean --timeout.rollout?"),
        ("serve t --max-turns 1", "did you mean --limits.max-turns?"),
        ("serve t --timeout 1", "did you mean --timeout."),
        ("serve t -workers 1", "did you mean --workers?"),
        ("serve t --workers.x 1", "unknown option --workers.x"),
        ("serve t --taskset. 1", "unknown option --taskset."),
        ("eval t --temperature 0", "did you mean --sampling.temperature?"),
        ("serve --taskset a --taskset b", "--tasksets.NAME"),
        ("serve --tasksets a", "--tasksets.NAME"),
        ("serve t --workers 1 --workers 2", "--workers is given twice"),
        ("serve t --workers --insecure", "--workers needs a value"),
        ("serve t --workers many", "workers: Input should be a valid integer"),
        ("serve t u", "unexpected argument 'u'"),
        ("worker", "--connect is missing"),
        ("eval t --seed 1", "--sampling.seed"),
        ("keys", "DIR argument is missing"),
        ("keys d --client a --client b", "a,b"),
        ("eval t -n -2", "num-tasks"),
        ("eval t -r 0", "rollouts"),
        ("eval t --sampling.top-p 2", "top_p"),
        ("eval t --resume", "--resume needs --output"),
        ("eval t --bind :1", "unknown option --bind"),
        ("eval t --key k", "--key has no effect without --server"),
        ("eval t --server h:1 --workers 3", "--workers has no effect with --server"),
        ("eval t --server h:1 --taskset.data f", "--taskset.data has no effect with --server"),
    ],
)
def test_refusals(line, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        read(line)


def test_a_variable_of_no_command_is_refused():
    with pytest.raises(ConfigError, match="did you mean ENVSERVER_TIMEOUT__ROLLOUT"):
        read("serve t", ENVSERVER_TIMEOUT_ROLLOUT="1")


def test_variables_that_are_meant_for_something_else_are_ignored():
    other_command = {"ENVSERVER_CONNECT": "h:1", "ENVSERVER_NUM_TASKS": "3", "ENVSERVER_WORKERS": ""}
    kubernetes = {
        "ENVSERVER_SERVICE_HOST": "10.0.0.1",
        "ENVSERVER_SERVICE_PORT_METRICS": "9000",
        "ENVSERVER_PORT": "tcp://10.0.0.1:5000",
        "ENVSERVER_WORKERS_PORT_5001_TCP_ADDR": "10.0.0.1",
    }
    assert read("serve t", **other_command, **kubernetes) == read("serve t")


def test_eval_takes_a_servers_file_and_stays_private(toml):
    path = toml("bind = '0.0.0.0:5000'\nkeys = 'k'\n[tasksets.train]\n[tasksets.test]\nname = 'gsm8k'\nlimit = 50")
    config = read(f"eval test --config {path} -n 7 --taskset.data f").serve_config()
    assert (config.bind, config.keys) == ("tcp://127.0.0.1:0", None)
    (choice,) = config.for_workers().tasksets.values()
    assert (choice.name, choice.options) == ("gsm8k", {"limit": 7, "data": "f"})
    assert read(f"eval test --config {path} --server h:1", ENVSERVER_WORKERS="9").workers == 2


@pytest.mark.parametrize(
    ("line", "limit"), [("-n 3", 3), ("-n 0", 0), ("-n 3 --taskset.limit 2", 2), ("-n 3 -s", None), ("-n -1", None)]
)
def test_n_reaches_the_loader(line, limit):
    assert read(f"eval t {line}").serve_config().taskset.options.get("limit") == limit


def test_only_the_embedded_model_has_its_replies_capped():
    assert read("eval t").sampling_values["max_tokens"] == EMBEDDED_MAX_TOKENS
    assert read("eval t --sampling.max-tokens 999").sampling_values["max_tokens"] == 999
    assert read("eval t --inference-url http://h/v1").sampling_values["max_tokens"] is None
    assert str(EMBEDDED_MAX_TOKENS) in SamplingOptions.model_fields["max_tokens"].description


def test_sampling_flags_match_the_wire():
    assert dict(SamplingOptions()) == {name: getattr(Sampling(), name) for name in Sampling.__struct_fields__}


def test_secrets_are_not_recorded():
    record = read(
        "eval t --inference-url http://me:hush@1@h/v1 --taskset.hf-token hush --harness.env.A hush "
        "--taskset.data https://h/f?access_token=hush&v=2 --sampling.max-tokens 5 "
        "--harness.command 'agent --api-key hush'"
    ).to_record()
    assert "hush" not in str(record)
    assert record["inference_url"] == "http://***@h/v1"
    assert record["taskset"]["data"] == "https://h/f?access_token=***&v=2"
    assert (record["sampling"]["max_tokens"], record["inference"]["api_key_var"]) == (5, "OPENAI_API_KEY")


def test_a_file_saved_on_windows(toml):
    text = "taskset = 'é'\n\n[timeout]\nrollout = 5\n"
    clean = read(f"serve --config {toml(text)}")
    windows = toml(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read(f"serve --config {windows}") == clean
    assert (clean.taskset.name, clean.timeout.rollout) == ("é", 5)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("taskset = 't'\nworkers = two\n", "line 2"),
        ("taskset = 't'\n# é\n".encode("cp1252"), "line 2 is not UTF-8"),
        ("[timeout]\nrolout = 1", "unknown option timeout.rolout; did you mean timeout.rollout?"),
        ("max-workers = 3\nmax_workers = 4", "max-workers is given twice"),
    ],
)
def test_a_broken_file_names_the_cause(toml, content, message):
    with pytest.raises(ConfigError, match=rf"settings\.toml.*{re.escape(message)}"):
        read(f"serve --config {toml(content)}")


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_is_described_in_the_help(name):
    command = load(name)
    text = command_help(name, command)
    for flag in flags(command.settings):
        assert flag.description, flag.name
        assert bool(re.search(rf"^  (-\w, )?--{flag.name}\s", text, re.M)) != (flag.target.key[0] in command.withheld)


def test_help_shows_defaults():
    text = " ".join(command_help("serve", load("serve")).split())
    assert re.search(r"--retries.model.max-retries N [^\[]*\[default: 3\]", text)
    assert re.search(r"--retries.rollout.max-retries N [^\[]*\[default: 0\]", text)


@pytest.mark.parametrize("page", ["configuration.md", "evaluating.md"])
def test_the_docs_name_only_real_flags(page, toml):
    text = (DOCS / page).read_text()
    for flag in set(re.findall(r"(?<![\w=-])--([a-z][\w.-]*\w)", text)) - {"help", "config", "version"}:
        assert any(resolve(load(name).settings, flag.split(".")) for name in COMMANDS), flag
    for example in re.findall(r"```toml\n(.*?)```", text, re.S):
        assert read(f"serve --config {toml(example)}").for_workers().tasksets


def test_the_documented_defaults_of_eval_are_true():
    rows = re.findall(r"^\| `(?:-\w`, `)?--([\w.-]+)[^|]*\| `([^`]+)` \|", (DOCS / "evaluating.md").read_text(), re.M)
    defaults = {flag.name: str(flag.default) for flag in flags(load("eval").settings)}
    assert rows
    assert dict(rows) == {name: defaults[name] for name, _ in rows}


def test_a_pasted_no_break_space_is_named(toml):
    path = toml("taskset =\u00a0'gsm8k'")
    with pytest.raises(ConfigError, match="the character there is NO-BREAK SPACE"):
        read(f"serve --config {path}")
