"""A loopback stand-in for a Kubernetes API server. Its replies follow a real one's: see deploy/checks/cluster.py."""

import asyncio
import contextlib
import json

from aiohttp import web

from tests.support.remote_machine import Machine, chunks, require_machines

RUNNING = {"phase": "Running", "containerStatuses": [{"name": "sandbox", "state": {"running": {}}}]}


def refusal(status, message):
    return web.json_response({"kind": "Status", "message": message}, status=status)


class KubernetesService:
    def __init__(self):
        self.pods, self.machines, self.jobs = {}, {}, {}
        self.quota = 100
        self.new_status = RUNNING

    async def end(self, name, status=None):
        """Kill a pod's processes. It is left with `status`, or with none is deleted."""
        if status:
            self.pods[name]["status"] = status
        else:
            del self.pods[name]
        await self.machines[name].destroy()

    async def create(self, request):
        pod = await request.json()
        if len(self.pods) >= self.quota:
            return refusal(403, "pods is forbidden: exceeded quota: small, requested: pods=1")
        if "dryRun" not in request.query:
            name = pod["metadata"]["name"]
            self.pods[name], self.machines[name] = pod | {"status": self.new_status}, Machine("any")
        return web.json_response(pod, status=201)

    async def pod(self, request):
        if not (pod := self.pods.get(name := request.match_info["name"])):
            return refusal(404, "not found")
        if request.method == "DELETE":
            await self.end(name)
        return web.json_response(pod)

    async def job(self, request):
        name, body = request.match_info.get("name", f"job-{len(self.jobs)}"), await request.json()
        self.jobs.setdefault(name, {}).update(body.get("spec", {}))
        return web.json_response({"metadata": {"name": name, "uid": name}})

    async def execute(self, request):
        async def forward(channel, pipe):
            async for data in chunks(pipe):
                await socket.send_bytes(channel + data)

        async def run():
            await asyncio.gather(forward(b"\1", process.stdout), forward(b"\2", process.stderr))
            status = {"reason": "NonZeroExitCode", "message": "it failed"} if await process.wait() else {}
            await socket.send_bytes(b"\3" + json.dumps(status).encode())

        if not (machine := self.machines[request.match_info["name"]]).running:
            return refusal(400, "container not found")
        await (socket := web.WebSocketResponse(protocols=["v4.channel.k8s.io"])).prepare(request)
        process = await machine.execute(*request.query.getall("command"))
        running = asyncio.create_task(run())
        async for message in socket:
            process.stdin.write(message.data[1:])
        running.cancel()
        return socket


@contextlib.asynccontextmanager
async def kubernetes_service(folder):
    """Yields the stand-in, whose `options` point the runtime at it and at nothing else."""
    require_machines()
    service, app = KubernetesService(), web.Application()
    pods, jobs = "/api/v1/namespaces/rl/pods", "/apis/batch/v1/namespaces/rl/jobs"
    app.router.add_post(pods, service.create)
    app.router.add_route("*", pods + "/{name}", service.pod)
    app.router.add_get(pods + "/{name}/exec", service.execute)
    app.router.add_post(jobs, service.job)
    app.router.add_route("*", jobs + "/{name}", service.job)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    config = {
        "current-context": "own",
        "contexts": [{"name": "own", "context": {"cluster": "own", "user": "own", "namespace": "rl"}}],
        "clusters": [{"name": "own", "cluster": {"server": f"http://127.0.0.1:{runner.addresses[0][1]}"}}],
        "users": [{"name": "own", "user": {"token": "stand-in"}}],
    }
    (folder / "kubeconfig").write_text(json.dumps(config))
    service.options = {"kubeconfig": folder / "kubeconfig", "allow_unenforced_network": True}
    try:
        yield service
    finally:
        await runner.cleanup()
