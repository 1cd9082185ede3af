import shutil
import subprocess

import pytest
import structlog

from envserver import ConfigError, Sandbox
from envserver._cli import main
from envserver.tasksets._harbor.format import Unsupported, read_settings
from envserver.tasksets.harbor import Harbor, HarborConfig
from envserver.tasksets.terminal_bench_2 import TerminalBench2, TerminalBenchConfig
from tests.support.container_tasks import FIX, SOLVE, TEST, make_pytest_task, make_task
from tests.support.containers import check_rewards, play
from tests.support.data import shared_data
from tests.support.docker_image import base_image


def load(data, **options):
    return list(Harbor(HarborConfig.parse({"data": str(data), **options})).load_tasks())


async def test_the_agent_cannot_see_the_tests_or_write_the_reward(tmp_path):
    forge = "echo 1 > /logs/verifier/reward.txt"
    wanted = {
        f"! ls /tests /solution/* && {SOLVE}": 1,
        f"{forge}; echo '{{\"reward\": 1}}' > /logs/verifier/reward.json": 0,
        f"setsid nohup bash -c 'while :; do {forge}; done' >/dev/null 2>&1 &": 0,
        f"{forge}; cp /usr/bin/true /usr/bin/rm": 0,
        "rm -rf /logs; touch /logs": 0,
        "rm /usr/bin/tar": 0,
        "rm -rf /usr/bin /app": 0,
    }
    await check_rewards("harbor", make_task(tmp_path, image=base_image()), wanted)


async def test_an_agent_that_runs_out_of_time_is_graded(tmp_path):
    options = make_task(tmp_path, "[agent]\ntimeout_sec = 1000", base_image()) | {"timeout_multiplier": 0.01}
    (tmp_path / "task.toml").write_text((tmp_path / "task.toml").read_text() + "[verifier]\ntimeout_sec = 10000\n")
    [output] = await play("harbor", options, [f"{SOLVE}; sleep 999"])
    assert (output.reward, output.stop_condition) == (1, "timeout")


async def test_tests_that_hang_score_zero(tmp_path):
    options = make_task(tmp_path, "[verifier]\ntimeout_sec = 1", base_image())
    [output] = await play("harbor", options, ["mkfifo greeting"])
    assert (output.reward, output.info["failure"]) == (0, "test.sh did not finish in 1 s")


async def test_named_rewards_files_variables_and_kept_servers(tmp_path, monkeypatch):
    monkeypatch.setenv("PASSED", "0.5")
    monkeypatch.setenv("SECRET", "9")
    settings = """
[environment.healthcheck]
command = "test -f given.txt"
[verifier.env]
A = "${PASSED}"
B = "${SECRET:-0}"
"""
    test = 'kill -0 "$(cat pid)" && echo "{\\"a\\": $A, \\"b\\": $B}" > /logs/verifier/reward.json'
    options = make_task(
        tmp_path / "server", settings, base_image(), {"tests/test.sh": test, "environment/given.txt": ""}
    )
    options |= {"pass_env": ["PASSED"], "keep_processes": ["serv*"]}
    [output] = await check_rewards("harbor", options, {"sleep 999 >/dev/null 2>&1 & echo $! > pid": 0.25})
    assert output.info["rewards"] == {"a": 0.5, "b": 0}
    with pytest.raises(ConfigError, match=r"\$\{PASSED\}.*pass-env"):
        load(tmp_path)


async def test_reward_files_as_scripts_write_them(tmp_path):
    options = make_task(tmp_path, image=base_image(), files={"tests/test.sh": "cp reward.* /logs/verifier"})
    wanted = {
        "echo nan > reward.txt": 0,
        "echo [1] > reward.json": 0,
        "echo 1.0 > reward.json": 1,
        """echo '{"reward": 1, "note": "all passed", "tests": 12}' > reward.json""": 1,
        "echo 1000000 > reward.txt": 0,
        "echo 1 > reward.json; echo 0 > reward.txt": 0,
    }
    await check_rewards("harbor", options, wanted)


async def test_a_task_whose_solution_earns_more_than_1_keeps_its_scale(tmp_path):
    files = {"tests/test.sh": "cp reward.txt /logs/verifier", "solution/solve.sh": "echo 100 > reward.txt"}
    options = make_task(tmp_path, image=base_image(), files=files)
    wanted = {40: 40, 1000000: 100, -5: -5, -1000000: -100}
    await check_rewards("harbor", options, {f"echo {given} > reward.txt": paid for given, paid in wanted.items()})
    with structlog.testing.capture_logs() as logs:
        [output] = await check_rewards("harbor", options | {"max_reward": 10}, {"echo 40 > reward.txt": 0})
    assert "--taskset.max-reward" in output.info["failure"]
    assert sum("--taskset.max-reward" in line["event"] for line in logs) == 1


def test_validate_builds_the_dockerfile_and_runs_the_solution(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("envserver.workers.logs.configure", lambda: None)
    files = {
        "environment/Dockerfile": f"FROM {base_image()}\nENV WORD=hello\n",
        "solution/solve.sh": "#!/bin/bash\necho $WORD > greeting\n",
    }
    make_task(tmp_path, image=None, files=files)
    assert main(["validate", "harbor", "--shortcut-tasks=0", "--taskset.data", str(tmp_path)]) == 0
    assert "1 of 1 gold answers also score full marks under --taskset.grading fresh" in capsys.readouterr().out


async def test_a_separate_verifier_gets_the_artifacts_alone_in_its_own_image(tmp_path):
    settings = """
[verifier]
environment_mode = "separate"
collect = [{command = "echo collected > /logs/artifacts/state"}]
[[artifacts]]
source = "/out"
exclude = ["*.log"]
"""
    check = "[[ $(cat /out/a /logs/artifacts/state) == $'1\\ncollected' && $(ls /out /app) != *log* && $OWN ]]"
    files = {
        "tests/Dockerfile": f"FROM {base_image()}\nENV OWN=1\nCOPY run.sh /tests/test.sh\n",
        "tests/run.sh": f"#!/bin/bash\n{check} && echo 1 > /logs/verifier/reward.txt",
    }
    options = make_task(tmp_path, settings, base_image(), files)
    (tmp_path / "tests" / "test.sh").unlink()
    await check_rewards("harbor", options, {"mkdir /out; echo 1 | tee /out/a /out/b.log /app/c.log": 1, "true": 0})
    with pytest.raises(ConfigError, match="cannot be graded shared"):
        load(tmp_path, grading="shared")


async def test_the_gold_run_excuses_what_it_has_too(tmp_path):
    options = make_pytest_task(tmp_path) | {"grading": "fresh"}
    with (tmp_path / "tests" / "test_outputs.py").open("a") as tests:
        tests.write("def test_optional():\n    __import__('pytest').skip()\n")
    [output] = await check_rewards("harbor", options, {f"{FIX}; touch conftest.py": 1})
    assert output.info["left_out"] == ["/testbed/conftest.py"]


def test_settings_and_multipliers(tmp_path):
    make_task(tmp_path, 'cpus = 2\nmemory = "2G"\nstorage_mb = 100\n[agent]\ntimeout_sec = 60')
    [task] = load(tmp_path, timeout_multiplier=3, resource_multiplier=0.5, limit_storage=True)
    assert (task.prompt, task.time_limit) == ("Greet.", 180)
    wanted = {
        "cpus": 1,
        "memory": "1GiB",
        "disk": "50MiB",
        "network": "proxy",
        "isolated": True,
        "usual_capabilities": True,
    }
    assert task.sandbox == Sandbox(image="unused", workdir="/app", **wanted)


def test_parsing_stops_at_the_limit(tmp_path):
    for name in ("a", "b/inner", "c"):
        make_task(tmp_path / name, "not TOML" if name == "c" else "")
    assert [task.name for task in load(tmp_path, limit=2)] == ["a", "b/inner"]
    assert [task.name for task in load(tmp_path, tasks=["inn*"])] == ["b/inner"]
    assert load(tmp_path, limit=0) == []
    with pytest.raises(ConfigError, match=r"cannot read .*c/task\.toml"):
        load(tmp_path)
    with pytest.raises(ConfigError, match="no supported task named d"):
        load(tmp_path, tasks=["d"])


def test_what_is_unsupported_is_refused_by_name_or_left_out(tmp_path):
    make_task(tmp_path / "a", "gpus = 0\nmcp_servers = []\n[environment.env]")
    make_task(tmp_path / "b", "gpus = 1\n[verifier]\nuser = 'x'", files={"environment/docker-compose.yaml": ""})
    with pytest.raises(ConfigError, match=r"task b .*: environment.gpus, verifier.user, environment/docker-compose"):
        load(tmp_path)
    assert [task.name for task in load(tmp_path, skip_unsupported=True)] == ["a"]


def test_a_test_script_that_cannot_start_is_refused(tmp_path):
    make_task(tmp_path, files={"tests/test.sh": TEST.replace("\n", "\r\n")})
    with pytest.raises(ConfigError, match=r"test\.sh has Windows line endings"):
        load(tmp_path)
    (tmp_path / "tests" / "test.sh").unlink()
    with pytest.raises(ConfigError, match=r"has no tests/test\.sh"):
        load(tmp_path)


def test_real_task_files():
    root = shared_data("harbor-tasks")
    for name, seconds in {"simple-task": 120, "multi-reward": 120, "multi-container": 600}.items():
        settings = read_settings(root / name)
        assert (settings.agent.timeout_sec, settings.environment.memory_mb) == (seconds, 2048)
    for name, feature in {"multi-step": "steps", "mcp-tools": "mcp_servers", "skills": "skills_dir"}.items():
        with pytest.raises(Unsupported, match=feature):
            read_settings(root / name)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_terminal_bench_is_fetched_at_a_revision(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    source = tmp_path / "source"

    def git(*words):
        return subprocess.check_output(["git", "-C", source, "-c", "user.name=a", "-c", "user.email=a@b", *words])

    for name in ("first", "second"):
        make_task(source / name)
        for words in (["init", "-q"], ["add", "."], ["commit", "-qm", name]):
            git(*words)
    config = TerminalBenchConfig(data=source.as_uri(), revision=git("rev-parse", "HEAD~").decode().strip())
    assert [task.name for task in TerminalBench2(config).load_tasks()] == ["first"]
    assert "kv-store-grpc" in TerminalBenchConfig().keep_processes
    assert len(TerminalBenchConfig().revision) == 40 and TerminalBenchConfig(data=str(source)).revision is None
    with pytest.raises(ConfigError, match="cannot fetch"):
        load(source.as_uri(), revision="missing")
