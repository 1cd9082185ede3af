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
