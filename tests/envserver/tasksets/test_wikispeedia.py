import re

import pytest

from envserver import ConfigError
from envserver.tasksets.wikispeedia import RaceConfig, Wikispeedia
from tests.support.tools import play, results

LINKS = """\
# Article names are URL-encoded.
# FORMAT:   linkSource   linkTarget
#

%C3%85land\tBaltic_Sea
%C3%85land\tDead_end
Baltic_Sea\tWashington%2C_D.C.
Washington%2C_D.C.\tAC%2FDC
"""
SWAPPED = re.sub(r"(.+)\t(.+)", r"\2\t\1", LINKS)


@pytest.fixture
def data(tmp_path):
    (tmp_path / "links.tsv").write_text(LINKS)
    return tmp_path


def tasks(data, **options):
    return list(Wikispeedia(RaceConfig.parse({"data": data, **options})).load_tasks())


def click(*links):
    return [("click", {"link": link}) for link in links]


async def test_following_links_arrives_however_they_are_spelt(data):
    moves = click("Dead end"), [("back", {})], click("baltic_sea"), click("Washington%2C_D.C."), click("AC/DC")
    output = await play("wikispeedia", *moves, taskset_options={"data": data})
    assert 'from the Wikipedia article "Åland" to the article "AC/DC"' in output.prompt[0]["content"]
    assert "Washington" not in output.prompt[0]["content"]
    assert (output.reward, output.metrics["moves"], output.stop_condition) == (1, 5, "game_over")


async def test_neither_a_jump_nor_a_claim_arrives(data):
    output = await play("wikispeedia", click("AC/DC"), "I am on AC/DC.", taskset_options={"data": data})
    assert output.reward == 0
    assert "has no link to 'AC/DC'" in results(output)[0]


@pytest.mark.parametrize(("wasted", "reward"), [(1, 1), (2, 0)])
async def test_one_reply_cannot_hold_more_moves_than_are_left_or_undo_a_win(data, wasted, reward):
    calls = [*click(*["Nowhere"] * wasted, "Baltic Sea", "Washington, D.C.", "AC/DC"), ("back", {})]
    output = await play("wikispeedia", calls, taskset_options={"data": data, "max_moves": 4})
    assert (output.reward, output.metrics["moves"]) == (reward, 4)


def test_tasks_are_distinct_seeded_and_exactly_that_far_apart(data):
    lines = [f"{page}\t{(page + step) % 20}" for page in range(20) for step in (1, 2)]
    (data / "links.tsv").write_text("\n".join(lines))
    races = tasks(data)
    assert sorted((int(task.start), int(task.target)) for task in races) == sorted(
        (page, (page + gap) % 20) for page in range(20) for gap in (5, 6)
    )
    (data / "links.tsv").write_text("\n".join(reversed(lines)))
    assert tasks(data, size=7) == races[:7] != tasks(data, size=7, seed=1)


@pytest.mark.parametrize(
    "saved",
    [
        LINKS.replace("\n", "\t\r\n").encode("utf-8-sig"),
        LINKS.replace("\t", ";").encode("utf-16"),
        f"linkSource,linkTarget\n{LINKS}".replace("\t", ",").encode(),
        f"My links\n\nLink target\tLink source\n{SWAPPED}".encode(),
        f"```\nTO\tFROM\tNote\n{SWAPPED}```".replace("\tBaltic_Sea", "\tBaltic_Sea\tchecked").encode(),
        LINKS.replace("Washington%2C_D.C.", '"Washington, D.C."').replace("\t", ",").encode(),
    ],
)
def test_the_file_reads_the_same_however_it_is_saved(data, saved):
    (other := data / "other.csv").write_bytes(saved)
    assert tasks(other, distance=1) == tasks(data, distance=1)


def test_what_cannot_be_played_is_refused(data):
    with pytest.raises(ConfigError, match=r"snap\.stanford\.edu.*--taskset\.data"):
        tasks(None)
    with pytest.raises(ConfigError, match="no two articles that are 4 clicks apart"):
        tasks(data, distance=4)
    (data / "links.tsv").write_text(f"{SWAPPED}1945\t%C3%85land\n")
    with pytest.raises(ConfigError, match="columns may be swapped; add a header"):
        tasks(data)
    (data / "links.tsv").write_text(f"{LINKS}My links\n")
    with pytest.raises(ConfigError, match=r"links\.tsv, line 9: .* not 'My links'"):
        tasks(data)
