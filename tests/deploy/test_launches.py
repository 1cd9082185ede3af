"""Each way of deploying gives its commands real settings, which agree with each other and with the platform's."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from envserver._cli.commands import load
from envserver._cli.parsing.settings import read_settings
from envserver.protocol.keys import KeyFile

ROOT = Path(__file__).parents[2]
KUBERNETES = ROOT / "deploy" / "kubernetes"
SBATCH = ROOT / "deploy" / "slurm.sbatch"
CLEAN_UP = 10
"""Seconds that a pool gives its workers after the drain."""


def parse(words, environment=None):
    return read_settings(load(words[0]), words[1:], environment or {})


def port(address):
    return int(re.search(r":(\d+)(/.*)?$", address)[1])


@pytest.fixture(scope="module")
def services():
    """As Compose sees them with no variable set."""
    text = re.sub(r"\$\{\w+:-([^}]*)\}", r"\1", (ROOT / "docker-compose.yml").read_text())
    return yaml.safe_load(text)["services"]


def settings_of(service):
    """A variable that is another command's is ignored, so here each must be a field of this one."""
    environment = {name: value or "" for name, value in service["environment"].items()}
    settings = parse(service["command"], environment)
    ours = {name.removeprefix("ENVSERVER_").lower() for name in environment if name.startswith("ENVSERVER_")}
    assert {name.partition("__")[0] for name in ours} <= type(settings).model_fields.keys()
    return settings


def test_compose_services_find_each_other(services):
    broker, worker, model = (settings_of(services[name]) for name in ("broker", "worker", "embedded"))
    assert worker.connect == f"tcp://broker:{port(broker.worker_bind)}"
    assert broker.inference_url == f"http://inference:{port(model.listen)}/v1"
    assert f"--port {port(model.listen)}" in services["vllm"]["command"]
    assert [port(published) for published in services["broker"]["ports"]] == [
        port(broker.bind),
        port(broker.metrics_bind),
    ]
    for name, address in (("broker", broker.metrics_bind), ("worker", broker.metrics_bind), ("embedded", model.listen)):
        assert port(services[name]["healthcheck"]["test"][2]) == port(address)
    for name in ("broker", "worker"):
        assert int(services[name]["stop_grace_period"].removesuffix("s")) > broker.broker.drain_wait + CLEAN_UP


def test_compose_publishes_on_loopback_and_shares_no_key(services):
    for service in services.values():
        assert all(published.startswith("127.0.0.1:") for published in service.get("ports", ()))
    keys = {name: [mount for mount in service["volumes"] if ":/keys/" in mount] for name, service in services.items()}
    assert keys["broker"] == [f"broker-keys:{settings_of(services['broker']).keys}:ro"]
    assert keys["worker"] == [f"worker-key:{settings_of(services['worker']).key.parent}:ro"]
    assert keys["vllm"] == keys["embedded"] == []


def test_compose_keeps_a_whole_set_of_keys_and_replaces_a_broken_one(services, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    for folder in ("broker", "worker", "trainer"):
        (tmp_path / folder).mkdir()

    def start(number):
        script = services["keys"]["command"][0].replace("/tmp/new", f"new-{number}")
        subprocess.run(
            [*services["keys"]["entrypoint"], script.replace("/keys", shlex.quote(str(tmp_path)))], check=True
        )
        server = KeyFile.read(tmp_path / "broker" / "server.key")
        for name, allowed in (("worker", "workers.allow"), ("trainer", "clients.allow")):
            key = KeyFile.read(tmp_path / name / f"{name}.key")
            assert key.server == server.public
            assert (tmp_path / "broker" / allowed).read_text() == f"{key.public} {name}\n"
        return server

    first = start(1)
    assert start(2) == first
    (tmp_path / "worker" / "worker.key").unlink()
    assert start(3) != first


def test_kubernetes_objects_agree():
    resources = yaml.safe_load((KUBERNETES / "kustomization.yaml").read_text())["resources"]
    documents = [document for name in resources for document in yaml.safe_load_all((KUBERNETES / name).read_text())]
    specs = {(document["kind"], document["metadata"]["name"]): document["spec"] for document in documents}
    templates = [specs["Deployment", f"envserver-{name}"]["template"] for name in ("broker", "worker")]
    [broker_box], [worker_box] = (template["spec"]["containers"] for template in templates)
    broker = parse([word.replace("=/config/", f"={KUBERNETES}/") for word in broker_box["args"]])
    worker = parse(worker_box["args"])

    service = specs["Service", "envserver"]
    ports = {"trainers": port(broker.bind), "workers": port(broker.worker_bind), "metrics": port(broker.metrics_bind)}
    assert {entry["name"]: entry["port"] for entry in service["ports"]} == ports
    assert {entry["name"]: entry["containerPort"] for entry in broker_box["ports"]} == ports
    assert [service["selector"].items() <= each["metadata"]["labels"].items() for each in templates] == [True, False]
    assert service["publishNotReadyAddresses"], "or no worker could join, and the broker would never be ready"
    assert worker.connect == f"tcp://envserver:{ports['workers']}"
    assert port(worker_box["readinessProbe"]["exec"]["command"][1]) == ports["metrics"]
    assert str(broker.keys) in [mount["mountPath"] for mount in broker_box["volumeMounts"]]
    assert str(worker.key.parent) in [mount["mountPath"] for mount in worker_box["volumeMounts"]]
    for template in templates:
        assert template["spec"]["terminationGracePeriodSeconds"] > broker.broker.drain_wait + CLEAN_UP

    [metric] = specs["HorizontalPodAutoscaler", "envserver-worker"]["metrics"]
    [rule] = yaml.safe_load((KUBERNETES / "prometheus-adapter.values.yaml").read_text())["rules"]["external"]
    assert metric["external"]["metric"]["name"] == rule["name"]["as"]
    assert int(metric["external"]["target"]["averageValue"]) < worker.workers * broker.worker.concurrency


def test_the_slurm_script_starts_a_broker_and_workers_that_agree(tmp_path):
    recorders = {
        "srun": 'while [ "$1" != envserver ]; do shift; done; exec "$@"',
        "envserver": 'printf "%s\\n" "$@" >"$1"; until [ -s serve -a -s worker ]; do sleep .1; done',
    }
    for name, script in recorders.items():
        (tmp_path / name).write_text(f"#!/bin/sh\ntrap '' TERM\n{script}\n")
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.defpath}", "SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "3"}
    flags = ["--taskset", "my tasks.py", "--inference-url", "http://gpu-node:8000/v1"]
    subprocess.run(["bash", SBATCH, *flags], env=environment | {"BROKER_HOST": "first"}, cwd=tmp_path, check=True)

    broker, worker = (parse((tmp_path / name).read_text().splitlines()) for name in ("serve", "worker"))
    assert broker.taskset.name == "my tasks.py"
    assert (worker.connect, worker.workers) == (f"tcp://first:{port(broker.worker_bind)}", 3)
    assert worker.key.parent == broker.keys
    assert int(re.search(r"--signal=B:TERM@(\d+)", SBATCH.read_text())[1]) > broker.broker.drain_wait + CLEAN_UP
