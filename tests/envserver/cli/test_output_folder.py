import json
from contextlib import ExitStack

import pytest

from envserver._evaluation.lines import to_line
from envserver._evaluation.output_folder import OutputFolder
from envserver._evaluation.plan import remaining
from envserver._evaluation.saved_run import Metadata, read_metadata, read_rows
from envserver.protocol.catalog import Endpoint, TasksetInfo
from envserver.protocol.messages import ServerInfo
from envserver.protocol.output import Branch, RolloutOutput, RoutedExperts
from envserver.workers.errors import ConfigError


def output(example, index, **fields):
    return RolloutOutput(
        rollout_id=f"g{example}-{index}", group_id=f"g{example}", example_id=example, task="t", **fields
    )


def begin(folder, closing, group_size=1, model="m", settings=None):
    server = ServerInfo(1, {"t": TasksetInfo(3, False, "default", "subprocess", "f")}, Endpoint("m", True), 8)
    metadata = Metadata(
        started="", taskset="t", model=model, expected_rollouts=6, settings=settings or {}, server=server
    )
    output_folder = OutputFolder(folder, True, metadata.settings, {}, closing)
    return output_folder, output_folder.begin(metadata, group_size)


def test_new_fields_flow_through_and_bytes_become_base64():
    class Later(RolloutOutput):
        pixels: bytes = b"\0\1\2"

    row = json.loads(to_line(Later(rollout_id="g-0", group_id="g", example_id=0, task="t")))
    assert row.keys() == {*Later.__struct_encode_fields__, "error"}
    assert (row["pixels"], row["reward"], row["error"]) == ("AAEC", None, None)


def test_a_branchs_other_fields_stand_beside_its_arrays():
    branch = Branch(routed_experts=RoutedExperts(bytearray(b"\0\1\2"), "uint8", [3]))
    (saved,) = json.loads(to_line(output(0, 0, branches=[branch])))["branches"]
    assert (saved["token_ids"], saved["routed_experts"]["data"]) == ([], "AAEC")


def test_a_value_that_json_cannot_hold_costs_nothing():
    row = json.loads(to_line(output(0, 0, reward=1.0, info={"pairs": {(1, 2): "\ud800"}})))
    assert (row["reward"], row["info"]) == (1.0, {"pairs": {"[1, 2]": r"\ud800"}})


@pytest.mark.parametrize("group_size", [1, 2])
def test_a_run_cut_anywhere_resumes_to_each_row_once(tmp_path, group_size):
    lines = [to_line(output(example, index)) for example in range(3) for index in range(2)]
    with ExitStack() as closing:
        begin(tmp_path, closing)
    for whole, line in enumerate(lines):
        for tail in (b"", line[:50], line[:-1]):
            (tmp_path / "results.jsonl").write_bytes(b"".join(lines[:whole]) + tail)
            with ExitStack() as closing:
                output_folder, done = begin(tmp_path, closing, group_size)
                assert len(done) == (whole + (tail == line[:-1])) // group_size * group_size
                for batch in remaining(range(3), 2, done):
                    for example in batch.examples:
                        for index in range(batch.n):
                            output_folder.write(batch.adopt(output(example, index)))
            assert sorted(line for line, _ in read_rows(tmp_path, dict)) == lines


def test_a_damaged_line_costs_only_itself(tmp_path):
    (tmp_path / "results.jsonl").write_bytes(b'{"a": 1}\n\xff{\n[]\n{"a": "\xe2\x80\xa8"}\n')
    assert [row for _, row in read_rows(tmp_path, dict)] == [{"a": 1}, None, None, {"a": "\u2028"}]


def test_two_runs_never_share_a_folder(tmp_path):
    with ExitStack() as closing:
        begin(tmp_path, closing)
        with pytest.raises(ConfigError, match="another evaluation is writing"):
            begin(tmp_path, closing)


def test_another_model_is_refused(tmp_path):
    with ExitStack() as closing:
        begin(tmp_path, closing)
    with ExitStack() as closing, pytest.raises(ConfigError, match="the model was m, and is now n"):
        begin(tmp_path, closing, model="n")


def test_metadata_takes_text_that_is_not_unicode(tmp_path):
    with ExitStack() as closing:
        begin(tmp_path, closing, model="\udcff")
    assert read_metadata(tmp_path).model == r"\udcff"


def test_a_later_format_is_refused_by_its_version(tmp_path):
    (tmp_path / "metadata.json").write_text('{"format_version": 2}')
    with pytest.raises(ConfigError, match="format version 2"):
        read_metadata(tmp_path)


def test_a_resumed_run_may_wait_longer_for_its_engine_but_not_render_differently(tmp_path):
    for wait in (1, 2):
        with ExitStack() as closing:
            begin(tmp_path, closing, settings={"inference": {"client": "chat", "outage_wait": wait}})
    with ExitStack() as closing, pytest.raises(ConfigError, match=r"--inference\.client"):
        begin(tmp_path, closing, settings={"inference": {"client": "tokens", "outage_wait": 1}})
