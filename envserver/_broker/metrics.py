"""/metrics for Prometheus, and the /healthz and /readyz probes."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from envserver.protocol.status import Status, Vitals
from envserver.workers.errors import ConfigError

Samples = dict[tuple[str, ...], float]


@asynccontextmanager
async def serve_metrics(address: str, status: Callable[[], Status]) -> AsyncIterator[str]:
    """Yields the base URL."""
    registry = CollectorRegistry()
    registry.register(_StatusCollector(status))
    ProcessCollector(registry=registry)

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        now = status()
        text = "".join(f"{line}\n" for line in (now.state, *now.problems))
        return web.Response(text=text, status=200 if now.state == "serving" else 503)

    app = web.Application()
    app.add_routes([web.get("/metrics", metrics), web.get("/healthz", healthz), web.get("/readyz", readyz)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    host, _, port = address.partition("://")[2].rpartition(":")
    try:
        try:
            await web.TCPSite(runner, None if host == "*" else host.strip("[]"), int(port)).start()
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot listen on {address} (--metrics-bind): {error}") from None
        yield f"http://{host}:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


class _StatusCollector(Collector):
    def __init__(self, status: Callable[[], Status]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        yield from _broker(status)
        yield from _workers(status)
        yield from _tasksets(status)


def _broker(status: Status) -> Iterator[Metric]:
    yield _gauge("queued", "Rollouts waiting for a worker.", {(): status.queued})
    yield _gauge("running", "Rollouts on workers.", {(): status.running})
    yield _gauge("undelivered", "Finished rollouts that no client has acknowledged.", {(): status.undelivered})
    yield _gauge("policy_version", "As the trainer last set it.", {(): status.policy.version})
    versions: Samples = {(model,): policy.version for model, policy in status.models.items()}
    yield _gauge("model_policy_version", "Of each model that has a pause or a version of its own.", versions, "model")
    yield _gauge("clients", "Clients with open requests.", {(): status.clients})
    yield _gauge("workers", "Workers that have joined.", {(): len(status.workers)})
    yield _gauge("capacity", "Rollouts that can run at once.", {(): sum(worker.capacity for worker in status.workers)})
    causes: Samples = {(cause,): cause == status.bottleneck for cause in ("inference", "environment", "trainer")}
    yield _gauge("bottleneck", "1 for the side that the others wait on.", causes, "side")
    sick: Samples = {(problem.kind, problem.name): 1 for problem in status.problems}
    yield _gauge("sick", "1 for each worker, replica, taskset, pool or reload that is failing.", sick, "kind", "name")
    yield _counter(
        "requeued", "Rollouts started again after a lost worker or message, or a worker's fault.", {(): status.requeued}
    )
    yield _counter("workers_lost", "Workers that died or were given up.", {(): status.workers_lost})
    if recording := status.recording:
        yield _counter("recorded", "Rollouts that --record saved.", {(): recording.saved})
        dropped: Samples = {(cause,): count for cause, count in recording.dropped.items()}
        yield _counter("record_dropped", "Rollouts that --record was to save, and could not.", dropped, "cause")


def _workers(status: Status) -> Iterator[Metric]:
    def gauge(name: str, meaning: str, read: Callable[[Vitals], float]) -> Metric:
        return _gauge(name, meaning, {(worker.name,): read(worker.vitals) for worker in status.workers}, "worker")

    yield gauge("worker_loop_lag_seconds", "Worst lateness of the event loop.", lambda vitals: vitals.loop_lag)
    yield gauge("worker_cpu_ratio", "Share of one core.", lambda vitals: vitals.cpu)
    yield gauge("worker_memory_bytes", "Resident memory.", lambda vitals: vitals.memory_mb * 2**20)
    yield gauge("worker_model_calls", "Open model calls.", lambda vitals: vitals.model_calls)
    yield gauge("worker_paused", "1 while its inference server is down.", lambda vitals: vitals.paused)


def _tasksets(status: Status) -> Iterator[Metric]:
    tasksets = status.tasksets.items()
    for field, meaning in (
        ("rollouts", "Finished rollouts."),
        ("scored", "Rollouts with a reward."),
        ("truncated", "Rollouts that a limit cut short."),
        ("sampled_tokens", "Tokens sampled."),
    ):
        yield _counter(field, meaning, {(name,): getattr(totals, field) for name, totals in tasksets}, "taskset")
    rewards: Samples = {(name,): totals.reward_sum for name, totals in tasksets}
    yield _gauge("reward_sum", "Sum of all rewards, which may fall.", rewards, "taskset")
    errors: Samples = {(name, kind): count for name, totals in tasksets for kind, count in totals.errors.items()}
    yield _counter("errors", "Rollouts without a reward.", errors, "taskset", "type")
    seconds: Samples = {(name, stage): spent for name, totals in tasksets for stage, spent in totals.seconds.items()}
    yield _counter("stage_seconds", "Time that finished rollouts spent in each stage.", seconds, "taskset", "stage")


def _gauge(name: str, meaning: str, samples: Samples, *labels: str) -> Metric:
    return _filled(GaugeMetricFamily(f"envserver_{name}", meaning, labels=labels), samples)


def _counter(name: str, meaning: str, samples: Samples, *labels: str) -> Metric:
    return _filled(CounterMetricFamily(f"envserver_{name}", meaning, labels=labels), samples)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, samples: Samples) -> Metric:
    for labels, value in samples.items():
        family.add_metric(labels, value)
    return family
