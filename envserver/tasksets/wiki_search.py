"""Answer trivia questions by searching and reading a corpus of wiki pages."""

import re
import sqlite3
import threading
from collections.abc import Sequence

from pydantic import Field

from envserver import ConfigError, DataConfig, Rollout, Row, Taskset, Toolset, reward, tasks_from_rows
from envserver.tasksets._shared.questions import INSTRUCTION, Question, QuestionConfig, is_answered

_RESULTS = 8
_MOST_TERMS = 32
_LEAD = "Introduction"
_HEADING = re.compile(r"^#{1,6} +(\S.*)$", re.MULTILINE)
_SEARCH = """
    SELECT page, section, snippet(sections, 2, '', '', '...', 32) FROM sections
    WHERE sections MATCH ? ORDER BY bm25(sections, 5, 2, 1), rowid LIMIT ?
"""


class WikiSearchConfig(QuestionConfig):
    data: str = "willcb/wiki-trivia-questions-v4"
    """A Hugging Face data set id, or a file, with the columns `question` and `answer`."""
    corpus: str = Field("willcb/rare-wiki-pages", min_length=1)
    """A Hugging Face data set id, or a file, with the columns `title` and `content`, which is Markdown."""


class Wiki(Toolset[WikiSearchConfig]):
    placement = "shared"

    def setup(self) -> None:
        self.lock = threading.Lock()
        self.index = sqlite3.connect(":memory:", check_same_thread=False)
        self.index.execute("CREATE VIRTUAL TABLE sections USING fts5(page, section, text, tokenize='porter unicode61')")
        self.pages: dict[str, list[tuple[str, int | None]]] = {}
        """Each page's headings, and their rows in the index."""
        for title, content in _pages(self.config.corpus):
            pieces = [_LEAD, *map(str.strip, _HEADING.split(content))]
            for heading, text in zip(pieces[::2], pieces[1::2], strict=True):
                if text:
                    row = self.index.execute("INSERT INTO sections VALUES (?, ?, ?)", (title, heading, text)).lastrowid
                    self.pages.setdefault(_key(title), []).append((heading, row))

    def search(self, query: str) -> list[dict[str, str]] | str:
        """Find the sections of wiki pages that best match some keywords."""
        terms = " OR ".join(f'"{term}"' for term in re.findall(r"\w+", query)[:_MOST_TERMS])  # never FTS5's own syntax
        with self.lock:
            found = self.index.execute(_SEARCH, (terms or '""', _RESULTS)).fetchall()
        return [dict(zip(("page", "section", "excerpt"), row, strict=True)) for row in found] or "Nothing matches."

    def read(self, page: str, section: str | None = None) -> str:
        """Read one section of a page.

        Args:
            page: The page's title.
            section: The section's heading. Leave it out for the start of the page and a list of its sections.
        """
        if not (sections := self.pages.get(_key(page))):
            raise ValueError(f"there is no page {page!r}; search for its title")
        contents = "Sections: " + "; ".join(dict.fromkeys(heading for heading, _ in sections))
        rows = [row for heading, row in sections if _key(heading) == _key(section or sections[0][0])]
        if not rows:
            raise ValueError(f"the page has no section {section!r}. {contents}")
        with self.lock:
            texts = [
                self.index.execute("SELECT text FROM sections WHERE rowid = ?", [row]).fetchone()[0] for row in rows
            ]
        return "\n\n".join(texts if section else [*texts, contents])


class WikiSearch(Taskset[Question, WikiSearchConfig]):
    """Answer trivia questions by searching and reading wiki pages."""

    toolsets = (Wiki,)

    def load_tasks(self) -> Sequence[Question]:
        return tasks_from_rows(self.config, self._task, columns=("question", "answer"))

    def _task(self, row: Row) -> Question:
        question = row.text("question")
        prompt = f"{question}\n\nSearch and read the wiki to find out. {INSTRUCTION}"
        return Question(
            prompt=prompt, system_prompt=self.config.system_prompt, question=question, answer=row.text("answer")
        )

    def gold_reply(self, task: Question) -> str:
        return f"<think></think>Answer: {' '.join(task.answer.split())}"

    @reward
    async def correct(self, task: Question, rollout: Rollout) -> bool:
        return await is_answered(task, rollout, self.config)


def _pages(corpus: str) -> Sequence[tuple[str, str]]:
    try:
        return tasks_from_rows(DataConfig(data=corpus), _page, columns=("title", "content"))
    except ConfigError as error:
        raise ConfigError(str(error).replace("--taskset.data", "--taskset.corpus")) from error


def _page(row: Row) -> tuple[str, str]:
    return row.text("title"), str(row["content"] or "")


def _key(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())
