import json

from pydantic import PositiveInt

from envserver.workers.harnesses.agents.installed import BinaryAgent
from envserver.workers.harnesses.program import AGENT_TIMEOUT, Assignment, Launch, ProgramConfig

_VARIABLES = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_TELEMETRY": "1",
    "DISABLE_ERROR_REPORTING": "1",
    "DISABLE_AUTOUPDATER": "1",
    "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL": "1",
    "CLAUDE_CODE_DISABLE_TERMINAL_TITLE": "1",  # naming it is a model call
    "CLAUDE_CODE_DISABLE_AUTO_MEMORY": "1",
    "CLAUDE_CODE_DISABLE_EXPERIMENTAL_BETAS": "1",
    "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",  # a line that changes at the top of the prompt would fork the branch
    "ENABLE_TOOL_SEARCH": "false",
    "IS_SANDBOX": "1",  # otherwise root may not skip the permission prompts
} | dict.fromkeys(("API_TIMEOUT_MS", "CLAUDE_STREAM_IDLE_TIMEOUT_MS", "MCP_TOOL_TIMEOUT"), str(AGENT_TIMEOUT * 1000))


class ClaudeCodeConfig(ProgramConfig):
    context_window: PositiveInt | None = None
    """Tokens near which it compacts its history. By default, Claude Code's own guess."""


class ClaudeCode(BinaryAgent[ClaudeCodeConfig]):
    """Anthropic's Claude Code."""

    name = "claude-code"
    tool_access = "mcp"

    async def launch(self, assignment: Assignment) -> Launch:
        command = [f"{await self.packages(assignment)}/claude_agent_sdk/_bundled/claude", "--print"]
        command += ["--dangerously-skip-permissions", "--no-session-persistence", "--disable-slash-commands"]
        command += ["--strict-mcp-config", "--disallowedTools=WebSearch,WebFetch", f"--model={assignment.model}"]
        if assignment.system_prompt:
            command += ["--append-system-prompt-file", await assignment.write("system.txt", assignment.system_prompt)]
        if assignment.mcp_url:
            server = {"type": "http", "url": assignment.mcp_url, "headers": assignment.authorization}
            command += [
                "--mcp-config",
                await assignment.write("mcp.json", json.dumps({"mcpServers": {"task": server}})),
            ]
        env = _VARIABLES | {"CLAUDE_CONFIG_DIR": assignment.folder, "CLAUDE_CODE_TMPDIR": assignment.folder}
        if self.config.context_window:
            env["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] = str(self.config.context_window)
        return Launch(command, assignment.prompt, env)
