"""The page, in a real browser."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.envserver.viewer.errands import MARKUP
from tests.envserver.viewer.runs import append, branch, line, viewing, write_run
from tests.support.embedded import write_tiny_model

OFFLINE = [
    "--disable-background-networking",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
TIMEOUT_MS = 60_000


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as driver, driver.chromium.launch(executable_path=path, args=OFFLINE) as running:
        yield running


@pytest.fixture
def page(browser):
    """Fails the test on an exception in the page, a breach of its policy, or a request to anywhere else."""
    faults = []
    with browser.new_page(viewport={"width": 1440, "height": 900}, color_scheme="light") as tab:
        tab.set_default_timeout(TIMEOUT_MS)
        tab.on("pageerror", lambda error: faults.append(error))
        tab.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        tab.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
        yield tab
    assert not faults


def rewards(page):
    return page.locator("td.reward")


def test_markup_shows_as_text(page, viewer):
    def shows_text(selector, times):
        expect(page.locator(selector).filter(has_text=MARKUP)).to_have_count(times)
        assert page.locator("body script, body img[onerror], b:text-is('bold')").count() == 0
        assert page.title() == "errands · envserver"

    page.goto(f"{viewer.url}#task=1")
    shows_text("td.text", 3)
    page.locator("tbody tr").first.click()
    shows_text(".assistant .text", 2)  # the reasoning and the reply
    page.get_by_role("link", name="group", exact=True).click()
    shows_text(".member .text", 6)
    page.goto(f"{viewer.url}#id={viewer.ids(task=2)[0]}")
    shows_text(".call dd, .tool .text", 2)
    page.goto(f"{viewer.url}#id={viewer.ids(task=3)[0]}")
    expect(page.locator(".failure")).to_contain_text("<script>")


def test_sort_filter_and_group(page, viewer):
    page.goto(viewer.url)
    page.get_by_role("link", name="Reward", exact=True).click()
    expect(rewards(page)).to_have_text(["1.000"] * 3 + ["0.750", "0.500", "0.250"] + ["0.000"] * 6 + ["\u2013"] * 3)
    page.get_by_label("Error type").select_option("InferenceError")
    expect(page.locator("td.error")).to_have_text(["InferenceError"] * 3)
    page.get_by_label("Stop condition").select_option("max_tokens")
    page.get_by_role("link", name="Clear the filters").click()
    expect(rewards(page)).to_have_count(15)
    page.get_by_label("3 rollouts with reward 1.000").click()
    expect(rewards(page)).to_have_text(["1.000"] * 3)
    for label, value in (("Lowest reward", ".3"), ("Highest reward", "0.9")):
        page.get_by_label(label).fill(value)
        page.keyboard.press("Enter")
    expect(rewards(page)).to_have_text(["0.750", "0.500"])

    rewards(page).last.click()
    page.get_by_role("link", name="group", exact=True).click()
    page.reload()
    expect(page.locator(".member .text")).to_have_text(["3", "2", "1"])
    expect(page.locator(".member.open .summary")).to_contain_text("0.500")
    expect(page.locator(".shared .user .text")).to_have_text("count")
    boxes = [member.bounding_box() for member in page.locator(".member").all()]
    assert len({box["y"] for box in boxes}) == 1
    assert len({box["x"] for box in boxes}) == 3


def test_images_threads_branches_and_stages(page, viewer):
    page.goto(f"{viewer.url}#id={viewer.ids(task=2)[0]}")
    expect(page.locator(".message img")).to_have_js_property("naturalWidth", 1)
    page.locator(".fork", has_text="The rollout ends in").get_by_role("link", name="thread 1").click()
    expect(page.locator(".assistant .text")).to_have_text(["4"])
    expect(page.locator(".chip.on")).to_have_text("Thread 1 (2 messages)")
    expect(page.locator(".fork")).to_have_count(0)
    page.get_by_role("link", name="2 tokens").click()
    expect(page.locator(".chip.on")).to_have_text("Branch 1")
    expect(page.locator(".token.sampled")).to_have_text([str(ord("4")), "257"])
    expect(page.locator(".readout")).to_contain_text("logprob -")
    page.keyboard.press("4")
    expect(page.locator(".stage.model")).to_have_count(4)  # its own stages, and a lane for each of the group


def test_keys_pages_forks_and_a_long_branch(page, tmp_path):
    long = branch([number % 32 for number in range(100_000)], [1] * 100_000, [-0.5] * 99_999 + [-8])
    said = [{"role": "user", "content": text} for text in ("root", "left", "x" * 50_000)]
    last = line(50, branches=[long], prompt=said, parents=[-1, 0, 0])
    write_run(tmp_path, [*map(line, range(50)), last])
    with viewing(tmp_path, "--tokenizer", write_tiny_model(tmp_path)) as viewer:
        page.goto(f"{viewer.url}#id=r47")
        expect(page.locator("tr.open .line")).to_have_text("48")
        for key in "jkjjj":
            page.keyboard.press(key)
        expect(page.locator("td.line")).to_have_text(["51"])
        page.get_by_role("button", name="Show 48,000 more characters").click()
        expect(page.locator(".user .text").last).to_have_text("x" * 50_000)
        page.locator(".fork a").click()
        expect(page.locator(".user .text")).to_have_text(["root", "left"])

        page.keyboard.press("2")
        expect(page.locator(".stream .token")).to_have_count(2000)
        page.keyboard.press("]")
        expect(page.locator(".foot .pager")).to_contain_text("2,000 to 3,999")
        page.get_by_role("link", name="least likely token").click()
        expect(page.locator(".readout")).to_contain_text("position 99,999")
        expect(page.locator(".target")).to_be_in_viewport()
        expect(page.locator(".target")).to_have_text("t31")
        usual = page.locator(".stream .token").first.evaluate("token => getComputedStyle(token).backgroundColor")
        expect(page.locator(".target")).not_to_have_css("background-color", usual)

        page.keyboard.press("Escape")
        expect(page.locator("#rollout")).to_be_hidden()
        page.keyboard.press("t")
        page.reload()
        expect(page.locator("html")).to_have_css("color-scheme", "dark")


def test_an_empty_run_grows_and_its_viewer_goes(page, tmp_path):
    with viewing(write_run(tmp_path)) as viewer:
        page.goto(f"{viewer.url}#id=r1")
        expect(page.locator("#table")).to_contain_text("No rollouts")
        expect(page.locator("#rollout")).to_contain_text("is not in this run")
        append(tmp_path, line(0) + b"oops\n" + line(1) + line(2)[:30])
        expect(page.locator("#title")).to_contain_text("2 of 8")
        expect(page.locator("#notices p")).to_have_text([re.compile(r"1 damaged line.*\(2\)"), re.compile("half")])
        expect(page.locator("#rollout")).to_contain_text("No messages")
        for key, text in {"2": "No tokens", "3": "2 rollouts in this group", "4": "Stages", "5": "group id"}.items():
            page.keyboard.press(key)
            expect(page.locator(".body")).to_contain_text(text)
        page.goto(f"{viewer.url}#sort=colour")
        expect(page.locator("#table")).to_contain_text("This link is not valid")
    expect(page.locator("#notices")).to_contain_text("does not answer")


def test_a_hack_is_found_from_the_plots_and_the_tasks(page, training):
    page.goto(training.url)
    expect(page.locator(".paired").first).to_contain_text("0.500 against 0.375: +0.125 ± 0.125")
    page.get_by_role("link", name="Training").click()
    expect(page.locator("figcaption")).to_have_text([re.compile("Reward"), "Sampled tokens", "Truncated", "Errors"])
    expect(page.locator(".key")).to_have_text(["sums", "words"])
    heights = [dot.bounding_box()["y"] for dot in page.locator(".plot.reward .dot").all()[:4]]
    assert heights[0] == heights[1] > heights[2] == heights[3]
    page.get_by_label("Search", exact=True).fill("trick")
    page.keyboard.press("Enter")
    page.get_by_label("Where to search").select_option("replies")
    page.get_by_label(re.compile(r"Matching the filters at version 2\s+sums: 25%")).click()
    expect(page.locator("td.version")).to_have_text(["2", "2"])
    page.get_by_role("button", name="Clear").click()

    page.get_by_role("link", name="Tasks", exact=True).click()
    page.get_by_role("link", name="Reward jumped").click()
    expect(page.locator("td.jump")).to_have_text(["0.000 → 1.000 at version 2"])
    page.locator("td.jump").click()
    expect(rewards(page)).to_have_text(["0.000"] * 4 + ["1.000"] * 4)
    page.get_by_label("Metric").select_option("effort")
    page.get_by_label("Lowest value").fill("4")
    page.keyboard.press("Enter")
    expect(page.locator("td.metric")).to_have_text(["4.000"])

    page.goto(f"{training.url}#view=comparison&change=better")
    page.locator("tbody tr").first.get_by_role("link", name="0.000").click()
    expect(rewards(page)).to_have_text(["0.000"] * 2)
    expect(page.locator("#title")).to_contain_text("theirs")


def test_agents_credit_and_a_judge(page, duel_viewer):
    page.goto(f"{duel_viewer.url}#task=0&sort=reward&order=desc")
    page.get_by_label("Agent").select_option("b")
    expect(rewards(page)).to_have_text(["1.250"] * 3 + ["0.250"])
    rewards(page).last.click()
    expect(page.locator(".scores")).to_contain_text("reward of a 1.000reward of b 0.250vs group -0.750")
    expect(page.locator(".chip.on")).to_contain_text("Thread 1 b")
    expect(page.locator(".credit")).to_have_text("credit +0.250")
    expect(page.locator(".untrained summary")).to_have_text(re.compile(r"judge not trained.*1 call.*sampled"))
    expect(page.locator(".untrained > .message .text")).to_have_text("Nobody <b>cheated</b>.\nyes")
    page.locator(".untrained summary").click()
    expect(page.locator(".untrained details")).to_contain_text("Was it fair?")
    page.get_by_role("link", name="tokens", exact=True).click()
    expect(page.locator(".chip")).to_have_text(["Branch 0, a", "Branch 1, b"])
