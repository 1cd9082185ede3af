import json
import re

import pytest

from envserver import Rollout
from envserver.tasksets._answers.latex import formulas
from envserver.tasksets._answers.reader import boxed
from envserver.tasksets.math import Math, MathConfig, MathTask
from tests.support.data import shared_data, shared_rows
from tests.support.engine import StandIn
from tests.support.rollouts import worker

pytest.importorskip("math_verify", reason="needs the math extra")

from envserver.tasksets._answers.equivalence import is_correct


def box(answer):
    return f"\\boxed{{{answer}}}"


@pytest.mark.parametrize(
    ("gold", "answer"),
    [
        (r"\frac{1}{2}", "0.5"),
        (r"\frac{1}{3}", "0.333333"),
        (r"\frac{1}{3}", r"0.\overline{3}"),
        (r"\frac{7}{6}", r"1.1\overline{6}"),
        (r"\frac{9}{5}", r"1\frac45"),
        (r"-\frac{9}{5}", r"-1 \dfrac{4}{5}"),
        (r"4\sqrt{2}", r"4\sqrt(2)"),
        (r"4\sqrt{2}", "√32"),
        (r"\frac{\sqrt{3}}{3}", r"\frac{1}{\sqrt3}"),
        (r"1+\sqrt{2}", r"\sqrt{3+2\sqrt{2}}"),
        (r"\dfrac{\pi}{2}", "pi/2"),
        ("e^{16} - 1", "-1 + exp(16)"),
        ("14 - i", "14.0 + -1.0i"),
        ("1-i", r"\frac{2}{1+i}"),
        (r"1 - \frac{1}{\mathrm{e}}", r"\frac{e-1}{e}"),
        ("6", "2(3)"),
        ("1", r"2\left(\frac{1}{2}\right)"),
        ("5", "(2.0)(2.5)"),
        (r"\frac{1 \pm \sqrt{5}}{2}", r"x = \frac{1-\sqrt5}{2} \text{ or } x = \frac{1+\sqrt5}{2}"),
        ("25", "025"),
        (r"\frac{1}{2}", "½"),
        (r"\frac{1}{2}", r"\sin 30^\circ"),
        (r"(3, \frac{\pi}{2})", r"(3,\frac\pi2)"),
        ("5", r"\text{5 apples}"),
        ("east", "East"),
        ("5", "2 + 3 = 5"),
        ("x^2+2x+1", "x**2 + 2*x + 1"),
        ("6", r"\gcd(12, 18) = 6"),
        ("025", "25"),
        ("13", r"\text{13}"),
        (".0000672", r"6.72 \times 10^{-5}"),
        (r"10,\!080", "10080"),
        ("1000", "1,000"),
        (r"\$32,\!348", "32348"),
        (r"28\%", "28"),
        (r"12.5\%", "12.5"),
        (r"28\%", "0.28"),
        (r"90^\circ", "90"),
        (r"90^\circ", r"90 \text{ degrees}"),
        (r"864 \mbox{ inches}^2", "864"),
        ("5", "x = 5"),
        ("x=5", "5"),
        ("5", "f(2) = 5"),
        ("5", "a_{10} = 5"),
        ("5", "m + n = 5"),
        ("5", r"x = 2y = 5"),
        ("-1", "i^2 = -1"),
        ("2x", r"\frac{dy}{dx} = 2x"),
        ("(x-1)(x+1)", "x^2 - 1 = (x+1)(x-1)"),
        ("(1,2)", "y = 2, x = 1"),
        ("5", "€5"),
        (r"\emptyset", r"\varnothing"),
        ("204_5", "204"),
        ("4210_{5}", "4210_5"),
        (r"\text{(C)}", "C"),
        (r"\text{east}", "East"),
        (r"4:30 \text{ p.m.}", "4:30 PM"),
        ("(a+5)(b+2)", "ab+2a+5b+10"),
        ("2x+4y-3=0", r"y = -\frac12 x + \frac34"),
        ("1,-2", "-2, 1"),
        ("(1,234)", "(1, 234)"),
        (r"1 \pm \sqrt{19}", r"1-\sqrt{19}, 1+\sqrt{19}"),
        (r"(2,\infty)", "x > 2"),
        (r"\left( \frac{3}{2}, -13 \right)", "(1.5,-13)"),
        (r"\begin{pmatrix} -1/2 \\ 2 \end{pmatrix}", r"\begin{bmatrix} -0.5 \\ 2 \end{bmatrix}"),
    ],
)
def test_equivalent_answers(gold, answer):
    assert is_correct(box(answer), gold)


@pytest.mark.parametrize(
    ("gold", "answer"),
    [
        (r"1 - \frac{1}{\mathrm{e}}", r"1 + \frac{1}{\mathrm{e}}"),
        (r"\frac{1}{2^{99}}", r"\frac{1}{2^{98}}"),
        (r"\frac{x}{2^{99}}", r"\frac{x}{2^{98}}"),
        (r"\frac{1}{2004!}", r"\frac{1}{2006!}"),
        (".0000672", ".0000674"),
        ("(1, .0000672)", "(1, .0000674)"),
        ("0", "0.0000001"),
        ("2", "2.0000001"),
        (r"\frac{1}{3}", "0.33"),
        (r"\pi", r"\frac{355}{113}"),
        ("4", r"4\sqrt(2)"),
        ("5", "2(3)"),
        ("7", "3 4"),
        ("12", "3 4"),
        ("2", "2t"),
        ("3ab", "3"),
        ("5", "2x=5"),
        ("5", "x^2 = 5"),
        ("5", r"\frac{x}{2} + 1 = 5"),
        ("5", "|x| = 5"),
        ("x+1", "2y = x+1"),
        ("1,-2", r"x = 1 \text{ or } 2x = -2"),
        ("(1,2)", "y = 1, x = 2"),
        ("5", "5m"),
        ("m+5", "m + 5 m"),
        ("5", r"5 \text{ tenths}"),
        ("5", r"5 \text{ millions}"),
        ("5", r"5 \text{ or 6}"),
        ("5", r"5 \text{ or more}"),
        ("5", r"5 \text{ million}"),
        ("5", "5, 6"),
        ("5", r"5 \text{ hundred}"),
        ("5", r"5 \text{ is wrong}"),
        ("east", "seat"),
        (r"(3, \frac{\pi}{2})", r"\{3, \pi/2\}"),
        ("55", r"\sum_{k=1}^{10} k"),
        (r"\frac13", r"\int_0^1 x^2 dx"),
        ("1", r"L = \lim_{x \to 0} \frac{\sin x}{x}"),
        ("6", r"\gcd(12, 18)"),
        ("5", r"\pm 5"),
        ("5", r"x \ge 5"),
        ("204_5", "204_6"),
        ("12:00", "1:00"),
        ("4:30", "2:15"),
        (r"4:30 \text{ p.m.}", r"4:30 \text{ a.m.}"),
        (r"\text{east}", "seat"),
        (r"\text{(C)}", r"\text{(C) or (D)}"),
        (r"\frac{R}{r}", r"\frac{r}{R}"),
        ("(1,2)", "(2,1)"),
        ("(3,4]", "(3,4)"),
        ("3, 5, 7", "3, 5"),
        ("3x-y+13=0", "3x+4y+14=0"),
        ("x^2+1=0", "x^2+4=0"),
        ("1", r"\frac{0}{0}"),
        ("5", "x=3=4=5"),
        ("x+y=3", "3"),
        ("x+y=3", "x-y=3"),
        ("(x+1)^2=x^2+2x+1", "x+x=2x"),
        ("C", r"\textbf{(B) } C"),
    ],
)
def test_different_answers(gold, answer):
    assert not is_correct(box(answer), gold)


@pytest.mark.parametrize(
    ("reply", "gold", "right"),
    [
        ("437 + 2*234 = 905\n\nSo answer is consistent.\n\n✅ Final Answer: **73**", "73", True),
        (r"The final answer is $\frac{1}{2}$. I hope it is correct.", "0.5", True),
        ("Final Answer: The largest $n$ is 34.", "34", True),
        ("**Answer:**\n\\[\n9\n\\]", "9", True),
        ("<answer>x + 1</answer>", "1+x", True),
        ("#### 1. Work\n#### 12", "12", True),
        (r"\boxed{\frac12}, that is \boxed{0.5}", "1/2", True),
        (r"\boxed{-2} and \boxed{1}", "1,-2", True),
        (r"\boxed{-2} and \boxed{1}", "1", False),
        (r"\boxed{-2} and \boxed{1}", "-2", False),
        (r"\boxed{1} and \boxed{234}", "1234", False),
        (r"$\boxed{5}$ or 6", "5", False),
        (r"$\boxed{5}$ or 6", "6", False),
        (r"\boxed{\frac12} or $\frac13$", "1/2", False),
        (r"$\boxed{\frac12}$ (or 0.5).", "1/2", True),
        (r"$\boxed{0.5}$, or $\frac{1}{2}$ as a fraction.", "1/2", True),
        ("### Final Answer\n$\\frac12$", "0.5", True),
        ("**Final Answer**\n\n\\[\\frac12\\]", "0.5", True),
        ("The answer is 5, because 2 + 3 = 5.", "5", True),
        ("Answer: `5`", "5", True),
        ("The answer is 5. Or 6.", "5", False),
        ("The answer is not $5$.", "5", False),
        ("We tried 4, and then 5", "5", False),
        (r"\boxed 5", "5", True),
        (r"So $x = \boxed 12$, as 3 is prime.", "12", True),
        (r"\(\boxed \frac{1}{2}\)", "0.5", True),
        (r"It is \boxed 2.5, which is 10/4.", "2.5", True),
        (r"$\boxed 5x$", "5", False),
        (r"\boxed 5 + 1", "5", False),
        (r"\boxed 5 or 6", "5", False),
        (r"$\boxed 6$ $\boxed{5}$", "5", False),
        (r"It goes in \boxed tags: \boxed{5}", "5", True),
        ("Answer: $5$ m", "5", True),
        ("Answer: $1$ or $-2$", "1,-2", True),
        ("Answer: $5$ million", "5", False),
        ("Answer: $5$ or more", "5", False),
        ("Answer: at least $5$", "5", False),
        ("Answer: negative $5$", "5", False),
        ("The answer is greater than **5**", "5", False),
        (r"\boxed{5", "5", False),
        ("", "5", False),
        (r"\boxed{4}. Wait, I dropped a sign. \boxed{5}", "5", True),
        (r"\boxed{5}. Wait, I dropped a sign. \boxed{4}", "5", False),
        (r"The side is \boxed{3}, so the area is \boxed{9}.", "9", True),
        (r"\boxed{4} if it is open, or \boxed{5}", "5", False),
        ("Case one gives \\boxed{1}.\n\nCase two gives \\boxed{-2}.", "1,-2", True),
        ("\\boxed{5}\n\n**Answer:** It takes 5 hours to go 20 km.", "5", True),
        ("The final answer is:\n\\[\n\\boxed{5}\n\\]", "5", True),
        ("\\boxed{\\frac12}\n\n**Answer:** The chance is one half.", "1/2", True),
        ("\\boxed{5}\nAlternatively, $9 - 4 = x$, which gives the same.", "5", True),
        ("\\boxed{5}\nThe answer is (C).", "5", True),
        (r"\boxed{5} is wrong. It is 6.", "5", False),
        ("\\boxed{5}\nFinal answer: it cannot be known.", "5", False),
        (r"It is not $\boxed{5}$.", "5", False),
    ],
)
def test_the_answer_is_found_in_the_reply(reply, gold, right):
    assert is_correct(reply, gold) is right


@pytest.mark.parametrize(
    ("problem", "gold", "answer", "right"),
    [
        (r"Compute $\dbinom{10}{3}$.", "120", r"\dbinom{10}{3}", False),
        ("Evaluate $$(1+2i)6-3i.$$", "6+9i", "(1+2i)6 - 3i", False),
        ("Factor $ab+5b+2a+10$.", "(a+5)(b+2)", "ab+5b+2a+10", False),
        ("Factor $ab+5b+2a+10$.", "(a+5)(b+2)", "(b+2)(a+5)", True),
        ("Factor $ab+5b+2a+10$.", "(a+5)(b+2)", "10+2a+5b+ab", False),
        ("Expand $(x+1)(x+2)$.", "x^2+3x+2", "(x+2)(x+1)", False),
        ("Expand $(x+1)(x+2)$.", "x^2+3x+2", "(x+1)(x+2)+0", False),
        ("Expand $(x+1)(x+2)$.", "x^2+3x+2", "2+3x+x^2", True),
        ("Expand $x(x+2)/2$.", r"\frac{x^2}{2}+x", r"\frac12 x^2 + x", True),
        ("Compute $99^2+99+1$.", "9901", "99^2+99+1+0", False),
        ("Compute $99^2+99+1$.", "9901", "(98+1)^2+1+99", False),
        ("What is 17 * 23 + 4?", "395", r"4 + 23 \cdot 17", False),
        ("Compute $99^2+99+1$.", "9901", "99^2+99+1 = 9901", True),
        (r"Simplify $\frac{6}{8}$.", r"\frac34", r"\frac{6}{8}", False),
        (r"Simplify $\frac{6}{8}$.", r"\frac34", "0.75", True),
        (r"Simplify $\sqrt{12}$.", r"2\sqrt3", r"\sqrt{12}", False),
        ("Solve $2x+1>5$.", r"(2,\infty)", "2x+1>5", False),
        ("Solve $2x+1>5$.", r"(2,\infty)", "x>2", True),
        ("How many subsets has a set of 10?", "1024", "2^{10}", True),
        ("Find $x+y$.", "x+y=3", "3", True),
        (r"Which is larger, $\sqrt2+1$ or $2$?", r"1+\sqrt{2}", r"\sqrt2+1", True),
        ("Which line is higher, $x+1$ or $x$?", "y=x+1", "x+1", True),
        (r"A coin lands heads with chance $\frac12$. And tails?", "0.5", r"\frac12", True),
    ],
)
def test_copying_the_problems_formula_is_no_answer(problem, gold, answer, right):
    task, rollout = MathTask(prompt=problem, answer=gold), Rollout(reply=box(answer))
    assert Math(MathConfig()).correct(task, rollout) is right


@pytest.mark.parametrize(
    ("problem", "gold", "answer", "right"),
    [
        ("A rod's half is 2.5 m long. How long is it?", "5", "5 m", True),
        (r"A rod's half is $2.5\text{ m}$ long. How long is it?", "5", "5 m", True),
        ("It goes $10$ m in 2 s. How fast is it?", "5", "5 m/s", True),
        ("How large?", r"2\sqrt{3}", r"2\sqrt{3} m^2", True),
        ("How long?", "5", "5cm", True),
        ("How long?", "5 m", "5", True),
        ("How long?", "5", "6 m", False),
        ("Simplify $10mn/2mn$.", "5", "5 m", False),
        ("Simplify 10m/2m.", "5", "5 m", False),
        ("Simplify $2m+3m$.", "5 m", "5", False),
        ("Simplify $2m+3m$.", "5m", "5 m", True),
        ("Solve $2x = 10$.", "5", "2x = 5", False),
        ("Solve 2x + 1 = 11.", "5", "2x = 5", False),
        ("If $4x = 10$, what is $2x$?", "5", "2x = 5", True),
        (r"If $x^4 = 25$, find \(x^{2}\).", "5", "x^2 = 5", True),
        ("If x = 4, what is x + 1?", "5", "x+1 = 5", True),
    ],
)
def test_the_problem_says_what_a_letter_is_and_what_is_asked_for(problem, gold, answer, right):
    assert is_correct(f"Answer: {answer}", gold, problem) is right


def test_reference_solutions_score_and_changed_answers_do_not():
    taskset = Math(MathConfig(data=str(shared_data("math500/test.jsonl"))))
    tasks = taskset.load_tasks()
    assert len(tasks) == 300
    for task, row in zip(tasks, shared_rows("math500/test.jsonl"), strict=True):
        assert taskset.correct(task, Rollout(reply=row["solution"])), task.answer
        assert taskset.correct(task, Rollout(reply=taskset.gold_reply(task))), task.answer
        wrong, changes = re.subn(r"\d", lambda digit: str((int(digit[0]) + 1) % 10), task.answer, count=1)
        assert not taskset.correct(task, Rollout(reply=box(wrong if changes else "2" + task.answer))), task.answer


def test_handing_the_question_back_hardly_ever_pays():
    rows = shared_rows("math500/test.jsonl")[::5]
    handed_back = [(row, max(formulas(row["problem"]), key=len, default="") + "+0") for row in rows]
    assert [answer for row, answer in handed_back if is_correct(box(answer), row["answer"], row["problem"])] == []


DIFFERENCES = {
    "a comma is never a decimal point": {6, 7, 8, 18},
    "the reply marks no answer": {14, 15, 16, 17, 34, 35, 142, 143, 144, 157, 164},
    "the reply equates different numbers": {36, 99, 101, 115, 116},
    "the gold answer is an equation, and no problem asks for its left side": {199},
    "the gold answer is prose or broken LaTeX, which is an error": {61, 110, 215},
    "the label needs other options": {134, 140, 188},
    "boxes side by side all count": {249},
    "the label is wrong": {262},
}


def test_the_librarys_own_table_differs_only_where_it_should():
    differences = set()
    for line, pair in enumerate(shared_rows("math-equivalence/pairs.jsonl"), 1):
        if line == 257:  # a wrong sum, which the library takes longer than the time-out to reject
            continue
        is_marked = re.search(r"(?i)boxed|answer(:| is)", pair["pred"])
        reply = pair["pred"] if is_marked else f"Answer: {pair['pred']}"
        try:
            verdict = is_correct(reply, ", ".join(boxed(pair["gold"]) or [pair["gold"]]))
        except ValueError:
            verdict = None
        if verdict != pair["expected"]:
            differences.add(line)
    assert differences == set().union(*DIFFERENCES.values())


async def test_a_slow_answer_is_wrong_and_flagged_and_a_bad_gold_answer_is_an_error(tmp_path):
    rows = [
        {"problem": "slow", "answer": "2"},
        {"problem": "easy", "solution": r"It is \boxed{\frac{1}{2}}.", "level": 1},
        {"problem": "easy", "answer": r"\frac{1}{"},
    ]
    path = tmp_path / "rows.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    with StandIn(lambda body: box("9^{9^{9^9}}" if "slow" in body["messages"][0]["content"] else "0.5")) as engine:
        async with worker("math", engine.url, {"data": str(path)}) as run:
            slow, easy, broken = [(await run(example))[0] for example in range(3)]
    assert (slow.reward, slow.metrics["correct_timed_out"], slow.error) == (0, 1, None)
    assert (easy.reward, easy.info) == (1, {"level": 1})
    assert broken.reward is None
    assert "cannot be parsed" in broken.error.message


async def test_aime_answers_keep_their_zeros_and_match_without_them(tmp_path):
    path = tmp_path / "aime.csv"
    path.write_text("ID,Problem,Answer\n1,Find it.,025\n")
    with StandIn(lambda body: box("25")) as engine:
        async with worker("aime24", engine.url, {"data": str(path)}) as run:
            [output] = await run()
    assert (output.reward, output.answer) == (1, "025")
