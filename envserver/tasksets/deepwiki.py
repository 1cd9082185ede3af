"""Answer questions about GitHub repositories, with the tools of DeepWiki's remote MCP server."""

import json
from collections.abc import Sequence
from typing import Any

from envserver import ConfigError, Player, Rollout, Row, Taskset, metric, reward, tasks_from_rows
from envserver.tasksets._shared.questions import INSTRUCTION, Question, QuestionConfig, is_answered

_PUBLIC_SERVER = "https://mcp.deepwiki.com/mcp"
_TOOLS = ("read_wiki_structure", "read_wiki_contents", "ask_question", "ask_wiki_question")
_LANGUAGE = "Which programming language is most of it written in?"
_LANGUAGES = {
    "pallets/flask": "Python",
    "BurntSushi/ripgrep": "Rust",
    "gohugoio/hugo": "Go",
    "redis/redis": "C",
    "rails/rails": "Ruby",
    "google/leveldb": "C++",
    "expressjs/express": "JavaScript",
    "google/guava": "Java",
}


class RepoQuestion(Question):
    repo: str


class DeepWikiConfig(QuestionConfig):
    data: str | None = None  # type: ignore[assignment]
    """A Hugging Face data set id, or a file, with the columns `repo`, `question` and `answer`. Unset, eight samples."""


class DeepWiki(Taskset[RepoQuestion, DeepWikiConfig]):
    """Answer questions about GitHub repositories, with DeepWiki's remote MCP server."""

    def load_tasks(self) -> Sequence[RepoQuestion]:
        if not self.config.tools:  # a training run's traffic goes to somebody else's server only by choice
            raise ConfigError(f"name the MCP server; for the public one, --taskset.tools.deepwiki.url {_PUBLIC_SERVER}")
        if self.config.data:
            return tasks_from_rows(self.config, self._task, columns=("repo", "question", "answer"))
        samples = ({"repo": repo, "question": _LANGUAGE, "answer": answer} for repo, answer in _LANGUAGES.items())
        return [self._task(Row(sample)) for sample in samples]

    def _task(self, row: Row) -> RepoQuestion:
        repo, question, answer = _repo_name(row.text("repo")), row.text("question"), row.text("answer")
        prompt = f"Look up the GitHub repository {repo} with the DeepWiki tools. {question}\n\n{INSTRUCTION}"
        system_prompt = self.config.system_prompt
        return RepoQuestion(prompt=prompt, system_prompt=system_prompt, repo=repo, question=question, answer=answer)

    @reward
    async def correct(self, task: RepoQuestion, rollout: Rollout) -> bool:
        """Score a right answer only if a tool was used, or the policy would learn to answer from memory."""
        return await self.looked_up(task, rollout) and await is_answered(task, rollout, self.config)

    @metric
    async def looked_up(self, task: RepoQuestion, rollout: Rollout) -> bool:
        messages = [message for conversation in rollout.conversations for message in conversation]
        answered = {message.get("tool_call_id") for message in messages}
        calls = (call for message in messages for call in message.get("tool_calls") or ())
        return any(call["id"] in answered and _is_about(call["function"], task.repo) for call in calls)

    async def solve(self, task: RepoQuestion, player: Player) -> None:
        await player.call("read_wiki_structure", {"repoName": task.repo})
        await player.say(f"<think></think>Answer: {' '.join(task.answer.split())}")


def _repo_name(text: str) -> str:
    return text.strip().removeprefix("https://github.com/").rstrip("/").removesuffix(".git")


def _is_about(function: dict[str, Any], repo: str) -> bool:
    try:
        named = json.loads(function["arguments"])["repoName"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return False
    repos = [_repo_name(str(name)).casefold() for name in (named if isinstance(named, list) else [named])]
    return function["name"].endswith(_TOOLS) and repo.casefold() in repos  # agents put a prefix before a tool's name
