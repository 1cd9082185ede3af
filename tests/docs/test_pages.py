"""The manual is whole: its links lead somewhere, it names all that is public, and no example goes untested."""

import re

import pytest

import envserver
from tests.docs.manual import BLOCKS, DOCS, PAGES, ROOT, example, shell_commands

CHECKED_PROGRAMS = {"envserver", "sbatch", "pip", "python", "python3", "pytest"}
"""test_commands.py checks every use of these."""
EXEMPT_PROGRAMS = {
    "docker": "needs an Engine and a registry; deploy/checks/compose.py runs it",
    "kubectl": "needs a cluster; deploy/checks/kubernetes.py runs it",
    "export": "the shell's own",
    ".": "the shell's own",
}
DIAGRAMS = ("text", "mermaid")
EXEMPT_BLOCKS = {
    ("trainer-adapters.md", "default_agent_loop="): "verl's own options, which only verl can read",
}
INTERNAL = {"may_be_provoked", "resolve", "rule_out_host"}
"""Members of public classes that are for envserver's own use. The manual leaves them out, so they are not public."""


def test_every_example_has_a_test():
    """To cover a new block, fence it as `python run`, or write a test that takes it with `example`."""
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/*.py"))
    taken = re.findall(r'\bexample\(\s*"([\w-]+\.md)",\s*"([^"]+)"', tests)
    covered = {(page, example(page, words)) for page, words in [*taken, *EXEMPT_BLOCKS]}
    for block in BLOCKS:
        if block.language not in ("python run", *DIAGRAMS) and (block.page, block.text) not in covered:
            programs = {command[0] for command in shell_commands(block)}
            assert programs and programs <= {*CHECKED_PROGRAMS, *EXEMPT_PROGRAMS}, f"no test takes {block}"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), target


def test_the_readme_lists_every_page():
    readme = PAGES["README.md"].read_text()
    assert [page.name for page in DOCS if f"({page.relative_to(ROOT)})" not in readme] == []


def test_no_two_pages_share_a_file_name():
    assert [page for page in DOCS if PAGES[page.name] != page] == []


def test_the_manual_names_the_whole_public_surface():
    text = "\n".join(page.read_text() for page in PAGES.values())
    words = {word.replace("-", "_") for word in re.findall(r"\w[\w-]*", text)}
    public = [getattr(envserver, name) for name in envserver.__all__]
    classes = [
        base for cls in public for base in getattr(cls, "__mro__", ()) if base.__module__.startswith("envserver")
    ]
    members = {name for cls in classes for name in [*vars(cls), *getattr(cls, "model_fields", ())]}
    assert {name for name in (*envserver.__all__, *members) if not name.startswith(("_", "model_"))} - words == INTERNAL
