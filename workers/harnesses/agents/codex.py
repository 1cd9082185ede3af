import json
from typing import Any

from pydantic import PositiveInt

from envserver.workers.harnesses.agents.installed import BinaryAgent
from envserver.workers.harnesses.program import AGENT_TIMEOUT, Assignment, Launch, ProgramConfig


class CodexConfig(ProgramConfig):
    context_window: PositiveInt | None = None
    """Tokens near which it compacts its history. By default, Codex's own guess."""


class Codex(BinaryAgent[CodexConfig]):
    """OpenAI's Codex CLI."""

    name = "codex"
    tool_access = "mcp"

    async def launch(self, assignment: Assignment) -> Launch:
        lines = (f"{key} = {_toml(value)}\n" for key, value in self._settings(assignment).items() if value is not None)
        await assignment.write("config.toml", "".join(lines))
        program = f"{await self.packages(assignment)}/codex_cli_bin/bin/codex"
        command = [program, "exec", "--skip-git-repo-check", "--dangerously-bypass-approvals-and-sandbox", "-"]
        return Launch(command, assignment.prompt, {"CODEX_HOME": assignment.folder})

    def _settings(self, assignment: Assignment) -> dict[str, Any]:
        settings: dict[str, Any] = {
            "model": assignment.model,
            "model_context_window": self.config.context_window,
            "developer_instructions": assignment.system_prompt or None,
            "model_provider": "proxy",
            "model_providers.proxy.name": "proxy",
            "model_providers.proxy.base_url": f"{assignment.url}/v1",
            "model_providers.proxy.env_key": "OPENAI_API_KEY",
            "model_providers.proxy.stream_max_retries": 0,  # it would sample again after a reply that was cut
            "web_search": "disabled",
            "check_for_update_on_startup": False,
            "analytics.enabled": False,
            "feedback.enabled": False,
            "otel.metrics_exporter": "none",
            "features.plugins": False,
            "features.apps": False,
        }
        if assignment.mcp_url:
            server = {"url": assignment.mcp_url, "bearer_token_env_var": "OPENAI_API_KEY", "required": True}
            server |= {"startup_timeout_sec": AGENT_TIMEOUT, "tool_timeout_sec": AGENT_TIMEOUT}
            settings |= {f"mcp_servers.task.{key}": value for key, value in server.items()}
        return settings


def _toml(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
