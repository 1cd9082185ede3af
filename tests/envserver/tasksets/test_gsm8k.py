import json
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envserver import ConfigError, Rollout
from envserver.tasksets._answers.numbers import final_number
from envserver.tasksets.gsm8k import GSM8K, GSM8KConfig, GSM8KTask
from tests.support.data import shared_data, shared_rows
from tests.support.engine import Say, StandIn
from tests.support.rollouts import worker


async def score(reply, answer="18", cut_off=False, **options):
    taskset = GSM8K(GSM8KConfig.parse(options))
    return await taskset.correct(GSM8KTask(answer=answer), Rollout(reply=reply, is_truncated=cut_off))


EIGHTEEN = [
    "#### 18",
    "#### eighteen",
    "Answer: 18; she sells 9 eggs.",
    "Plan:\na: count\nb: sell\nShe makes $18.",
    "#### 18\n**Answer:** see above",
    "#### 9. No wait\n#### 18",
    "Answer: 9\nThe correct answer is clearly 18.",
    "After buying 2, Janet has 18 eggs.",
    "She makes $18.\nCheck: 18 / 2 = 9.",
    "The answer is 18 eggs, not counting the broken ones.",
    "I will skip the <think> tags, and `</think>` too.\n#### 18",
    "####18",
    "#### 18<|im_end|>",
    "#### 18\n\nQuestion: Tom has 5 or 6 apples.",
    "The answer is 18. She sells 9 eggs.",
    "9 * 2 = 18\r\n#### 18\r\n",
    "#### $18.00",
    "#### **18**",
    "**#### 18**",
    "#### 18 dollars",
    "#### $18/day",
    "####\n18",
    "#### 9 * 2 = 18",
    "#### 18\n\nThat is 2 dollars for each of 9 eggs.",
    "#### 18 (9 eggs * $2)",
    "#### 1. Count the eggs\n9 are left.\n#### 2. Sell them\n#### Final Answer\n$18",
    "#### Step 1: 16 - 7 = 9\n#### Step 2: 9 * 2\n#### 18",
    "#### 1. **Eggs left**\n9\n#### 18",
    "I must end with #### <number>.\n#### 18",
    r"\boxed{18}",
    r"$\boxed 18$ is what 9 eggs bring.",
    r"\[ \boxed{\$18.00} \]",
    r"\boxed{18 \text{ dollars}}",
    r"\boxed{\text{18}}",
    r"\boxed{\textbf{\$18}}",
    r"\boxed{18\,\text{cm}^2}",
    r"\boxed{18^\circ}",
    r"\boxed{18\%}",
    r"\boxed{x = 18}",
    r"\boxed{\dfrac{36}{2}}",
    r"\boxed{\boxed{18}}",
    r"It goes in \boxed{}: \boxed{18}",
    "\\boxed{18}\n\n#### 18",
    r"The final answer is $\boxed{18}$. I hope it is correct.",
    r"The answer is \(18\).",
    "A: 18",
    "A: 16 eggs are laid, and 9 sold.\n#### 18",
    "#### 18 (9 eggs at $2)",
    "#### 18\nFinal answer: she makes $18.",
    "A: Janet has 16 eggs and sells 9. The answer is 18.",
    "A: 5 apples\nB: 13 apples\n#### 18",
    "Answer: 16 - 7 = 9 eggs are left.\n#### 18",
    "Answer:\n1. She has 9 eggs.\n2. She sells them.\n#### 18",
    "The answer is 18, because 9 * 2 = 18.",
    "The answer is $18 for 9 eggs.",
    "The answer is 9 * 2 = 18.",
    "The answer is: 18",
    "The answer is 18!",
    "THE ANSWER IS 18",
    "The answer is 18 or 18.0",
    "The answer is 18 more apples than before.",
    "**Answer:** 18",
    "**Answer**: $18",
    "With 2*234 = 468\n\n✅ Final Answer: **18**",
    "### Final Answer\n\n- **$18** per day",
    "Final answer:\n\\[\n18\n\\]",
    "Final Answer: Janet makes $18 every day.",
    "**Final Answer:** Janet makes **$18** from 9 eggs.",
    '{"steps": "9 * 2", "answer": 18}',
    '{"answer": "18", "eggs": 9}',
    "<reasoning>The answer is 17?</reasoning>\n<answer>\n18\n</answer>",
    "She sells 9 eggs. So she makes 9 * 2 = $<<9*2=18>>18 a day. Hope this helps!",
    "She has 16 eggs. After 1 day, she has made **$18**.",
    "18",
    "#### 1.8e1",
    "#### 18 ####",
    "#### 18\nThe answer is eighteen.",
    "#### 18\n#### Done",
    "#### 18\nThe final answer is above.",
    "#### Two methods\nThe first is quicker.\nSo she makes 18",
    "#### 18 times",
    "She goes twice, and so pays $18.",
    "Twice 9 = 18",
    "#### 18\n#### Explanation\nShe sells what is left.",
    "#### 18\nThis answer is in dollars.",
    "She makes $18. I hope this answer is helpful.",
    "Answer: Two steps are needed, for 16 eggs.\nShe makes $18.",
    "#### \uff11\uff18",
    "<think>#### 17</think>#### 18",
    "The template opened this. #### 17</think>#### 18",
    "[THINK]The answer is 17.[/THINK]The answer is 18.",
]


@pytest.mark.parametrize("reply", EIGHTEEN)
async def test_a_right_answer_scores_however_it_is_written(reply):
    assert await score(reply)
    assert not await score(reply, answer="9")


@pytest.mark.parametrize(
    ("reply", "value"),
    [
        ("the answer is $1,018.00.", 1018),
        (r"\boxed{1{,}018}", 1018),
        (r"\boxed{1,\!018}", 1018),
        (r"\boxed{1\,018}", 1018),
        ("#### 1 018", 1018),
        ("#### -5", -5),
        ("#### \u22125", -5),
        ("#### -$5", -5),
        ("#### $-5", -5),
        (r"\boxed{- 5}", -5),
        ("The answer is negative 5.", -5),
        (r"\boxed{-\frac{1}{2}}", Fraction(-1, 2)),
        (r"\boxed{\frac{-1}{2}}", Fraction(-1, 2)),
        (r"\boxed{2\frac12}", Fraction(5, 2)),
        ("#### 2 1/2", Fraction(5, 2)),
        ("#### 2½", Fraction(5, 2)),
        ("#### 2 and a half hours", Fraction(5, 2)),
        ("#### 2 trillion", 2 * 10**12),
        ("#### 18 m²", 18),
        ("#### .5", Fraction(1, 2)),
        ("#### 0.1", Fraction(1, 10)),
        ("#### 25%", 25),
        ("#### $1.5 million", 1_500_000),
        ("#### $70k", 70_000),
        ("#### 70km", 70),
        (r"\boxed{1.5 \times 10^{3}}", 1500),
        ("#### 9007199254740993", 9007199254740993),
    ],
)
def test_values_are_exact(reply, value):
    assert final_number(reply) == value


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "####",
        "#### 180",
        "#### -18",
        "#### 18.000001",
        "#### 18/5",
        "#### 18/0",
        "#### 18 million",
        "#### 18 + 1",
        "#### 18^2",
        "#### 18²",
        "#### half of 18",
        "twice 18",
        "#### double $18",
        "The answer is the square root of 18.",
        "#### 18 plus one",
        "three times 18",
        "18 millions",
        "#### 18 hundredths",
        "She has 18 eggs.\n#### twenty",
        "She has 18 eggs.\n#### Twenty\nHope this helps!",
        "She has 18 eggs.\n#### many",
        "She has 18 eggs. The answer is twenty.",
        "She has 18 eggs.\n**Final answer:** it cannot be known",
        "She has 18 eggs. <answer>a lot</answer>",
        r"She has 18 eggs. \boxed{\text{no solution}}",
        "#### over 18",
        "Answer: under 18",
        "18 is wrong.",
        "#### <18",
        "#### 18 or more",
        "#### 18 or nineteen",
        "#### at least 18",
        "The answer is not 18.",
        "It isn't 18.",
        "Is it 18?",
        r"\boxed{\sqrt{18}}",
        r"\boxed{18\pi}",
        r"\boxed{18!}",
        r"\boxed{18x}",
        r"\boxed{x \neq 18}",
        r"\boxed{x >= 18}",
        r"\boxed{18",
        "She has 18 eggs, and so she makes 36 dollars.",
        "<think>#### 18",
        "<think>So \\boxed{18}</think>",
        "<think>a</think><think>#### 18",
        "<think>a</reasoning>#### 18",
        "#### 18</think>",
        "#### 18<think>or is it",
    ],
)
async def test_a_wrong_or_missing_answer_scores_nothing(reply):
    assert not await score(reply)


@pytest.mark.parametrize(
    "form",
    [
        "#### A or B",
        "#### A, B",
        "#### A,B",
        "#### A B",
        "#### A; B",
        "#### A and B",
        "#### A as well as B",
        "#### A. B.",
        "#### A\nFinal answer: she makes $B.",
        "#### A\nOr it may well be B",
        "The answer is A. No wait, it's B.",
        "#### A-B",
        "#### A to B",
        "#### A (B)",
        "#### A = B",
        "#### A dollars per day or B",
        "#### A dollars per day, B dollars per day",
        "#### A. Or maybe B.",
        "#### A\nB",
        "#### A\nor B",
        "#### A" + " " * 1000 + "B",
        "#### A\n#### B",
        "#### A #### B",
        "\\boxed{A}\n#### B",
        "The answer is A. \\boxed{B}",
        "The answer is A. The answer is B.",
        "The answer is either A or B.",
        "The answer is A, but it could be B.",
        "The answer is **A** or **B**.",
        "Answer:\n- A\n- B",
        "<answer>A</answer><answer>B</answer>",
        "<answer>A\nB</answer>",
        r"\boxed{A} \boxed{B}",
        r"$\boxed A$ $\boxed{B}$",
        r"\boxed{A, B}",
        r"\boxed{A \text{ or } B}",
        r"\boxed{x = A, x = B}",
        r"\boxed{A} or B",
        r"\boxed{A}, B",
        r"A or \boxed{B}",
        "A\nB",
        "Maybe A. Maybe B.",
        "It is A. It is B.",
        "**A** **B**",
        "A, **B**",
    ],
)
async def test_listing_answers_scores_nothing(form):
    for first, second in (("18", "19"), ("17", "18")):
        reply = form.replace("Answer", "answer").replace("A", first).replace("B", second)
        assert not await score(reply), reply


async def test_the_question_handed_back_is_no_answer():
    task = GSM8KTask(prompt="Ann has 18 eggs. She sells none. How many has she?", answer="18")
    assert not await GSM8K(GSM8KConfig()).correct(task, Rollout(reply=task.prompt))


@pytest.mark.parametrize(
    ("prompt", "right"), [("Answer after ####.", "#### $18"), (r"Put it in \boxed{}.", r"\boxed{18}"), ("?", "#### 18")]
)
async def test_strict_mode_takes_only_the_form_that_was_asked_for(prompt, right):
    taskset, task = GSM8K(GSM8KConfig(strict=True)), GSM8KTask(prompt=prompt, answer="18")
    assert await taskset.correct(task, Rollout(reply=right))
    assert await taskset.correct(task, Rollout(reply=taskset.gold_reply(task)))
    for reply in ("18", "The answer is 18.", "<answer>18</answer>", right.replace("18", "18 eggs")):
        assert not await taskset.correct(task, Rollout(reply=reply))


async def test_reasoning_that_the_template_opened_must_be_closed():
    reply = "Let me see. The answer is 18. Let me check that"
    assert await score(reply)
    assert not await score(reply, cut_off=True)
    assert not await score(reply, template_opens_reasoning=True)
    assert await score(reply, cut_off=True, template_opens_reasoning=False)
    assert await score("Hm.</think>" + reply, cut_off=True, template_opens_reasoning=True)


async def test_a_whole_reply_after_one_that_was_cut_off_is_graded():
    rollout = Rollout(reply="#### 18", is_truncated=True, stop_condition="completed")
    assert await GSM8K(GSM8KConfig()).correct(GSM8KTask(answer="18"), rollout)


@pytest.mark.parametrize(
    "unit",
    ["1", "1,", "1 ", "{", "\\boxed{", "#", "#### 18\n", "<think>", "</think>", "*", " ", "\n", "answer is ", "("],
)
async def test_huge_replies_are_scored(unit):
    """Two million characters: anything worse than linear would not finish."""
    filler = unit * (2_000_000 // len(unit))
    assert not await score(f"#### {filler}", answer="7")
    assert not await score(f"\\boxed{{{filler}}}", answer="7")
    assert not await score(filler, answer="7")


PIECES = ["####", "\\boxed{", "}", "answer is", "A:", "\n", " ", "1", "0", ",", ".", "/", "-", "e", "=", "²", "\\frac"]


@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=20).map("".join))
def test_no_reply_breaks_the_grader(reply):
    assert isinstance(final_number(reply), Fraction | None)


async def test_every_reference_solution_scores_and_no_changed_one_does():
    taskset = GSM8K(GSM8KConfig(data=str(shared_data("gsm8k/test.jsonl"))))
    tasks = taskset.load_tasks()
    assert len(tasks) == 1319
    for task, row in zip(tasks, shared_rows("gsm8k/test.jsonl"), strict=True):
        assert await taskset.correct(task, Rollout(reply=row["answer"]))
        assert await taskset.correct(task, Rollout(reply=taskset.gold_reply(task)))
        assert not await taskset.correct(task, Rollout(reply=row["answer"] + "1"))


async def test_it_agrees_with_the_published_labels():
    verdicts = [
        (await score(sample["solution"], row["ground_truth"].rpartition("A: ")[2]), sample["is_correct"])
        for row in shared_rows("gsm8k/model_solutions.jsonl")
        for sample in row.values()
        if isinstance(sample, dict)
    ]
    assert len(verdicts) == 1200
    assert [ours for ours, _ in verdicts] == [label for _, label in verdicts]


@pytest.mark.parametrize("answer", ["#### many", "#### 3 or 4", "1,5", "B12", "(3)", "($1,200.50)", "3-"])
def test_a_gold_answer_that_is_no_number_is_refused_at_start_up(tmp_path, answer):
    path = tmp_path / "rows.jsonl"
    path.write_text("\n" + json.dumps({"question": "How many?", "answer": answer}))
    with pytest.raises(ConfigError, match=r"rows\.jsonl, line 2: the answer .* is not one number"):
        GSM8K(GSM8KConfig(data=str(path))).load_tasks()


async def test_rollouts_are_scored_with_and_without_the_engines_reasoning_parser(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text(json.dumps({"question": "Twice 9?", "answer": "9 * 2 = <<9*2=18>>18\n#### 18"}))
    replies = iter([Say("#### 18", reasoning="#### 17"), Say(None, reasoning="#### 18"), Say("#### 18")])
    with StandIn(lambda body: next(replies)) as engine:
        async with worker("gsm8k", engine.url, {"data": str(path), "template_opens_reasoning": True}) as run:
            outputs = [(await run())[0] for _ in range(3)]
    assert [(output.reward, output.answer) for output in outputs] == [(1, "18"), (0, "18"), (0, "18")]
    assert "18" not in json.dumps(engine.calls[0].body["messages"])
