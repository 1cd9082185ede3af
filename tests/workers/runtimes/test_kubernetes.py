"""The kubernetes runtime through the real client library, on a stand-in. deploy/checks/cluster.py uses a real node."""

import asyncio
import contextlib

import pytest

from envserver.workers.cache import shared_root
from envserver.workers.errors import ConfigError, SandboxError
from envserver.workers.runtimes.base import Sandbox
from tests.docs.manual import example
from tests.support.kubernetes_service import kubernetes_service
from tests.support.runtimes import RuntimeCase, eventually, open_pool

OUT_OF_MEMORY = {"containerStatuses": [{"name": "sandbox", "state": {"terminated": {"reason": "OOMKilled"}}}]}
EVICTED = {"phase": "Failed", "reason": "Evicted"}
OVER_ITS_DISK = "Pod ephemeral local storage usage exceeds the total limit of containers 20Mi. "
DISRUPTED = {"conditions": [{"type": "DisruptionTarget", "status": "True"}]}


@pytest.fixture
async def service(tmp_path):
    async with kubernetes_service(tmp_path) as service:
        yield service


def pool_on(service, **options):
    return open_pool(RuntimeCase("kubernetes", lambda: contextlib.nullcontext(service.options)), **options)


async def test_a_pod_has_its_limits_template_and_owner_and_no_token(service):
    template = example("kubernetes-runtime.md", "runtimeClassName") + "\n  automountServiceAccountToken: true"
    async with pool_on(service, pod_template=template, lease=600) as pool:
        runtime = await pool.acquire(Sandbox(image="task:1", cpus=1.5, disk="1GiB"))
        assert (await runtime.run("cat", stdin=b"x" * 300_000)).stdout == "x" * 300_000
        [pod] = service.pods.values()
    spec, [container] = pod["spec"], pod["spec"]["containers"]
    assert (spec["runtimeClassName"], spec["automountServiceAccountToken"]) == ("gvisor", False)
    assert (container["image"], container["command"], spec["activeDeadlineSeconds"]) == (
        "task:1",
        ["sleep", "600"],
        600,
    )
    assert container["resources"] == {
        "requests": {"cpu": "250m", "memory": "512Mi"},
        "limits": {"cpu": "1500m", "memory": str(2 << 30), "ephemeral-storage": str(1 << 30)},
    }
    assert pod["metadata"]["labels"]["envserver/network"] == "none"
    assert service.jobs[pod["metadata"]["ownerReferences"][0]["name"]]["ttlSecondsAfterFinished"] == 0
    assert not service.pods


@pytest.mark.parametrize(
    ("status", "is_scored"),
    [
        (None, False),
        (EVICTED | DISRUPTED | {"message": "The node was low on resource: memory."}, False),
        (OUT_OF_MEMORY | DISRUPTED, False),
        (OUT_OF_MEMORY, True),
        (EVICTED | {"message": OVER_ITS_DISK}, True),
    ],
)
async def test_a_pod_that_ends_is_scored_only_if_it_passed_its_own_limit(service, status, is_scored):
    async with pool_on(service) as pool:
        runtime = await pool.acquire(Sandbox())
        process = await runtime.background("sleep 100")
        await service.end(str(runtime.label), status)
        with contextlib.nullcontext() if is_scored else pytest.raises(SandboxError):
            assert await process.wait() == 137
        if is_scored:
            assert ((await runtime.run("true")).exit_code, await runtime.kill_all()) == (137, False)


async def test_a_shared_folder_that_the_pod_already_has_is_not_copied(service, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folders = [shared_root() / name for name in ("mounted", "missing")]
    async with pool_on(service) as pool:
        runtime = await pool.acquire(Sandbox())
        await runtime.write(f"{folders[0]}/agent", "the volume's")
        for folder, wanted in zip(folders, (b"the volume's", b"the worker's"), strict=True):
            folder.mkdir(parents=True)
            (folder / "agent").write_text("the worker's")
            assert await runtime.read(f"{await runtime.share(folder)}/agent") == wanted


async def test_a_full_quota_makes_a_sandbox_wait(service):
    service.quota = 1
    async with pool_on(service) as pool:
        first = await pool.acquire(Sandbox())
        second = asyncio.create_task(pool.acquire(Sandbox()))

        async def was_refused():
            return pool._capacity._refused_at > 0

        await eventually(was_refused)
        await pool.release(first)
        assert (await (await second).run("true")).exit_code == 0


async def test_an_image_that_cannot_be_had_is_named_and_its_pod_removed(service):
    waiting = {"reason": "ErrImageNeverPull", "message": 'image "task:1" is not present'}
    service.new_status = {"containerStatuses": [{"name": "sandbox", "state": {"waiting": waiting}}]}
    async with pool_on(service) as pool:
        with pytest.raises(SandboxError, match="task:1") as raised:
            await pool.acquire(Sandbox())
    assert (raised.value.retryable, service.pods) == (False, {})


@pytest.mark.parametrize("template", ["missing.yaml", "spec: [1]", "spec: {", "nodeSelector: {pool: cpu}"])
async def test_a_template_that_is_no_pod_is_refused(service, template):
    async with pool_on(service) as pool:
        config = pool.config.model_copy(update={"pod_template": template})
        with pytest.raises(ConfigError, match="pod-template"):
            await asyncio.to_thread(pool._kind.cls.check, config, Sandbox())
