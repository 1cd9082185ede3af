import asyncio
import json

import pytest

from envserver import ConfigError, Rollout
from envserver.tasksets._shared.questions import Question, QuestionConfig, is_answered
from tests.support.engine import Say, StandIn
from tests.support.rollouts import worker
from tests.support.tools import play, results

PAGES = {
    "Mirrow Lighthouse": "# Mirrow Lighthouse\n\nA tower.\n## History\nIt was designed by Zoë Quill.\n\n## Lamp\nOil.",
    "Quill pen": "A pen that was used in many a lighthouse.",
    "Blank": "",
}


@pytest.fixture
def options(tmp_path):
    pages = (json.dumps({"id": title, "title": title, "content": text}) for title, text in PAGES.items())
    (tmp_path / "pages.jsonl").write_text("\n".join(pages))
    (tmp_path / "questions.csv").write_text("question,answer\nWho designed the Mirrow lighthouse?,Zoë Quill\n")
    return {"data": str(tmp_path / "questions.csv"), "corpus": str(tmp_path / "pages.jsonl")}


def researcher(body):
    last = body["messages"][-1]["content"]
    if len(body["messages"]) == 1:
        return Say(tool_calls=[("search", {"query": last.splitlines()[0]})])
    if len(body["messages"]) == 3:
        best = next(found for found in json.loads(last) if "designed" in found["excerpt"])
        return Say(tool_calls=[("read", {"page": best["page"], "section": best["section"]})])
    return f"Answer: {last.partition(' by ')[2]}"


async def test_many_rollouts_search_and_read_one_index(options):
    with StandIn(researcher) as engine:
        async with worker("wiki-search", engine.url, options) as run:
            groups = await asyncio.gather(*(run(n=4) for _ in range(4)))
    assert [output.reward for group in groups for output in group] == [1] * 16


async def test_reading(options):
    calls = [{"page": "mirrow_lighthouse"}, {"page": "Quill pen", "section": "Nib"}, {"page": "Atlantis"}]
    lead, no_section, no_page = results(
        await play("wiki-search", [("read", call) for call in calls], taskset_options=options)
    )
    assert lead == "A tower.\n\nSections: Mirrow Lighthouse; History; Lamp"
    assert no_section.endswith("the page has no section 'Nib'. Sections: Introduction")
    assert "there is no page 'Atlantis'" in no_page


async def test_a_query_is_only_ever_words(options):
    queries = ["", "*", 'zoe" AND NOT (text:', "designing", "word " * 10_000]
    output = await play("wiki-search", [("search", {"query": query}) for query in queries], taskset_options=options)
    assert [text == "Nothing matches." for text in results(output)] == [True, True, False, False, True]
    assert all(json.loads(text)[0]["section"] == "History" for text in results(output)[2:4])


async def test_a_corpus_without_its_columns_is_refused(options):
    with pytest.raises(ConfigError, match="there is no column 'title'"):
        await play("wiki-search", taskset_options=options | {"corpus": options["data"]})
    with pytest.raises(ConfigError, match=r"--taskset\.corpus: there is no file"):
        await play("wiki-search", taskset_options=options | {"corpus": "missing.jsonl"})


@pytest.mark.parametrize(
    ("gold", "reply", "is_right"),
    [
        ("Zoë Quill", "I read the page.\n\n**Answer:** zoe quill.", True),
        ("Zoë Quill", "Zoë Quill", True),
        ("Zoë Quill", "\\boxed{\\text{Zoë Quill}}", True),
        ("The U.S. Navy", 'The answer is "US Navy".', True),
        ("1,200", "Answer: 1200", True),
        ("1990\u20131995", "Answer: 1990-1995", True),
        ("Zoë Quill", "Answer: Zoë Quill or Ann Reed", False),
        ("Zoë Quill", "Answer: not Zoë Quill", False),
        ("Zoë Quill", "Answer: Zoë Quill\nAnswer: Ann Reed", False),
        ("Zoë Quill", "<think>Answer: Zoë Quill", False),
        ("काम", "Answer: काम।", True),
        ("काम", "Answer: कम", False),
        ("かぎ", "Answer: かき", False),
        ("C", "Answer: C++", False),
        ("3.5", "Answer: 35", False),
        ("5", "Answer: -5", False),
        ("!!!", "Answer: ?", False),
        ("!!!", "", False),
    ],
)
async def test_short_answers(gold, reply, is_right):
    task = Question(question="?", answer=gold)
    assert await is_answered(task, Rollout(reply=reply), QuestionConfig(data="unused")) is is_right


@pytest.mark.parametrize(
    ("reply", "verdict", "reward", "asked"),
    [("Answer: Ms Quill", "yes", 1, 1), ("Answer: Reed", "no", 0, 1), ("Zoe Quill", "no", 1, 0), ("", "yes", 0, 0)],
)
async def test_a_judge_is_asked_only_about_other_words(options, reply, verdict, reward, asked):
    with StandIn(lambda body: f"Verdict: {verdict}") as judge:
        options["judge"] = {"inference_url": judge.url, "model": "stand-in"}
        output = await play("wiki-search", reply, taskset_options=options)
    assert (output.reward, len(judge.calls)) == (reward, asked)
