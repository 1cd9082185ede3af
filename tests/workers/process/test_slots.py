import psutil
import pytest

from envserver.protocol.status import Vitals
from envserver.workers.config import RolloutConfig
from envserver.workers.process import open_files
from envserver.workers.process.slots import Host, Slots


class Worker:
    def __init__(self, **options):
        sent = RolloutConfig.parse({"worker": options}).to_json()
        self.short_of, self.ended, self.cpu_seconds = None, 0, 100.0
        self.slots = Slots(RolloutConfig.model_validate_json(sent).worker, self)

    def is_short_of_cpu(self):
        return self.short_of == "cpu"

    def is_short_of_memory(self):
        return self.short_of == "memory"

    def after(self, beats, ending=100, cpu=0.05, children=0.0, sandboxes=False, **stages):
        for _ in range(beats):
            self.ended += ending
            self.cpu_seconds += cpu + children
            self.slots.beat(Vitals(cpu=cpu, stages=stages), self.ended, self.cpu_seconds, sandboxes)
        return self.slots.rollouts, self.slots.graders


@pytest.fixture(autouse=True)
def many_files(monkeypatch):
    monkeypatch.setattr(open_files, "most_rollouts", lambda: 8000)


def test_slots_follow_the_rollouts_that_are_away_from_the_engine_up_to_a_bound():
    worker = Worker()
    assert worker.after(10, model=200, harness=56) == (256, 32)
    assert worker.after(1, setup=100, finalize=10, score=50, model=96) == (288, 64)
    assert worker.after(10, setup=100, finalize=10, score=50, model=96) == (416, 192)
    assert worker.after(100, setup=5000) == (1024, 256)
    assert worker.after(1, model=1024) == (256, 32)


def test_each_limit_that_is_set_holds_even_at_its_default_value():
    assert Worker(concurrency=256).after(100, score=100) == (256, 132)
    assert Worker(graders=32).after(100, score=100) == (356, 32)
    assert Worker(concurrency=2000, graders=4).after(100, score=2000) == (2000, 4)


def test_a_stage_that_is_a_queue_gets_no_more_than_half_a_minute_of_work_added():
    assert Worker().after(100, ending=0, score=256)[0] == 256
    assert Worker().after(100, ending=2, score=256)[0] == 256 + 60


@pytest.mark.parametrize(
    ("short_of", "use"), [("memory", {}), ("cpu", {"children": 1.0}), ("cpu", {"sandboxes": True})]
)
def test_slots_are_given_back_when_the_host_is_short_of_what_they_use(short_of, use):
    worker = Worker()
    assert worker.after(10, score=200, **use)[0] == 456
    worker.short_of = short_of
    assert 256 < worker.after(1, score=200, **use)[0] < 456
    assert worker.after(60, score=200, **use) == (256, 32)


def test_a_busy_event_loop_gets_no_more_slots():
    assert Worker().after(10, cpu=1.0, score=200) == (256, 32)


def test_a_neighbours_load_takes_no_slots_from_rollouts_that_only_wait():
    worker = Worker()
    worker.short_of = "cpu"
    assert worker.after(10, score=200) == (456, 232)


def test_slots_stay_within_the_limit_on_open_files(monkeypatch):
    for room, slots in ((300, 300), (100, 256)):
        monkeypatch.setattr(open_files, "most_rollouts", lambda room=room: room)
        assert Worker().after(100, setup=500)[0] == slots


def shortages(monkeypatch, host, load=50, free=0.5):
    memory = psutil.virtual_memory()
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory._replace(available=free * memory.total))
    monkeypatch.setattr(psutil, "cpu_percent", lambda percpu: [load] * psutil.cpu_count())
    return host.is_short_of_cpu(), host.is_short_of_memory()


def test_a_machine_runs_short_of_cpu_or_memory(monkeypatch, tmp_path):
    assert shortages(monkeypatch, Host(tmp_path)) == (False, False)
    assert shortages(monkeypatch, Host(tmp_path), load=99) == (True, False)
    assert shortages(monkeypatch, Host(tmp_path), free=0.1) == (False, True)


def test_a_container_runs_short_when_throttled_or_near_its_memory_limit(monkeypatch, tmp_path):
    host = Host(tmp_path)

    def after(throttled, limit):
        (tmp_path / "cpu.stat").write_text(f"usage_usec 5\nnr_throttled {throttled}\n")
        (tmp_path / "memory.stat").write_text("anon 700\nfile 5000\nshmem 100\n")
        (tmp_path / "memory.max").write_text(f"{limit}\n")
        return shortages(monkeypatch, host)

    assert after(0, "max") == (False, False)
    assert after(3, "max") == (True, False)
    assert after(3, 2000) == (False, False)
    assert after(3, 1000) == (False, True)
