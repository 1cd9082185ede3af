import json

from pydantic import PositiveInt

from envserver.workers.harnesses.program import AGENT_TIMEOUT, Assignment, Launch, ProgramConfig, ProgramHarness

_LONGEST_ARGUMENT = 4000


class KimiCodeConfig(ProgramConfig):
    program: str = "kimi"
    """Its name or path in the runtime. It is not on PyPI, so the image must have it."""
    context_window: PositiveInt | None = None
    """Tokens near which it compacts its history. By default, Kimi Code's own guess."""


class KimiCode(ProgramHarness[KimiCodeConfig]):
    """Moonshot's Kimi Code CLI, which the runtime's image must hold."""

    has_system_prompt = False
    tool_access = "mcp"

    async def launch(self, assignment: Assignment) -> Launch:
        env = {
            "KIMI_CODE_HOME": assignment.folder,
            "KIMI_DISABLE_TELEMETRY": "1",
            "KIMI_CODE_NO_AUTO_UPDATE": "1",
            "KIMI_MODEL_PROVIDER_TYPE": "openai",
            "KIMI_MODEL_NAME": assignment.model,
            "KIMI_MODEL_BASE_URL": f"{assignment.url}/v1",
            "KIMI_MODEL_API_KEY": assignment.secret,
            "KIMI_MCP_TOOL_TIMEOUT_MS": str(AGENT_TIMEOUT * 1000),
        }
        if self.config.context_window:
            env["KIMI_MODEL_MAX_CONTEXT_SIZE"] = str(self.config.context_window)
        if assignment.mcp_url:
            server = {"url": assignment.mcp_url, "headers": assignment.authorization}
            await assignment.write("mcp.json", json.dumps({"mcpServers": {"task": server}}))
        prompt = assignment.prompt
        if len(prompt) > _LONGEST_ARGUMENT or "\0" in prompt:  # it reads a prompt from nowhere else
            prompt = (
                f"Your task is in the file {await assignment.write('task.md', prompt)}. Read all of it, then do it."
            )
        return Launch([self.config.program, "--prompt", prompt], env=env)
