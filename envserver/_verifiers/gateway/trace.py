"""A `RolloutOutput` as a `verifiers` trace."""

from typing import Any

from envserver.protocol.output import POLICY, Branch, Message, RolloutOutput, RoutedExperts, Timing, Turn

Record = dict[str, Any]


def head(output: RolloutOutput, task: Record) -> Record:
    """Returns a `verifiers` episode without its traces."""
    errors = [{"type": error.type, "message": f"{error.message} (stage: {error.stage})"} for error in output.errors]
    return {"env": {"id": output.task}, "task": task, "ok": output.reward is not None, "errors": errors}


def deltas(output: RolloutOutput, task: Record, model: str, sampling: Record) -> list[Record]:
    """Returns a `verifiers` trace for each trained agent that moved. An unscored one would read as a 0."""
    moved = {turn.agent for turn in output.trajectory} or output.rewards
    return [delta(output, task, model, sampling, agent) for agent in output.rewards if agent in moved]


def delta(output: RolloutOutput, task: Record, model: str, sampling: Record, agent: str = POLICY) -> Record:
    """Returns one agent's whole `verifiers` trace."""
    trace_id = output.rollout_id if agent == POLICY else f"{output.rollout_id}/{agent}"
    named = {} if agent == POLICY else {"name": agent.partition("#")[0]}
    tools = [tool.get("function", tool) for tool in output.oai_tools or ()]
    tools = [{name: value for name, value in tool.items() if value is not None} for tool in tools]
    graph = _Graph(output, tools)
    calls = [
        {
            "node": graph.add(turn),
            "model": model,
            "sampling": sampling,
            "finish_reason": turn.finish_reason,
            "usage": turn.usage,
        }
        for turn in output.trajectory
        if turn.agent == agent
    ]
    return {
        "trace": trace_id,
        "open": {"version": 1, "id": trace_id, "task": task},
        "nodes": graph.nodes,
        "calls": calls,
        "set": {
            "agent": {"config": {"model": model, "sampling": sampling}} | named,
            "tools": tools,
            "rewards": {"reward": {"score": output.rewards[agent]}},
            "metrics": output.metrics,
            "info": output.info,
            "is_completed": True,
            "ok": True,
            "stop_condition": output.stop_condition,
            "timing": _timing(output.timing),
        },
    }


class _Graph:
    """Each branch is a chain with a root of its own, so its nodes' tokens add up to exactly that branch.

    A reply holds every token since the branch's last turn. Where a fork reads an earlier reply again, that copy is not
    marked as sampled, so no token is trained twice.
    """

    def __init__(self, output: RolloutOutput, tools: list[Record]) -> None:
        self.nodes: list[Record] = []
        self._tools = tools
        self._branches = output.branches
        self._messages = output.prompt + output.completion
        self._parents = output.parents or range(-1, len(self._messages) - 1)
        self._placed: dict[tuple[int | None, int], int] = {}
        """Nodes, by branch and message."""
        self._latest: dict[int | None, Turn] = {}
        """Each branch's last turn so far."""

    def add(self, turn: Turn) -> int:
        """Adds a turn's new messages, and returns the node of its reply."""
        new, known = [], turn.message
        while known >= 0 and (turn.branch, known) not in self._placed:
            new.append(known)
            known = self._parents[known]
        earlier = self._latest.get(turn.branch) if turn.branch is not None else None
        parent = self._placed.get((turn.branch, earlier.message if earlier else known))
        for index in reversed(new):
            node = {"parent": parent, "message": _message(self._messages[index])}
            self.nodes.append(node | {"tools": self._tools} if parent is None else node)
            parent = self._placed[turn.branch, index] = len(self.nodes) - 1
        self.nodes[-1]["sampled"] = True
        if turn.branch is not None:
            self.nodes[-1] |= _tokens(self._branches[turn.branch], earlier.end if earlier else 0, turn)
        self._latest[turn.branch] = turn
        return len(self.nodes) - 1


def _tokens(branch: Branch, first: int, turn: Turn) -> Record:
    tokens: Record = {
        "token_ids": branch.token_ids[first : turn.end].tolist(),
        "mask": [False] * (turn.start - first) + [True] * (turn.end - turn.start),
        "logprobs": branch.logprobs[turn.start : turn.end].tolist(),
    }
    if branch.routed_experts:
        tokens["routed_experts"] = _experts(branch.routed_experts, first, turn.end)
    return tokens


def _experts(experts: RoutedExperts, first: int, end: int) -> Record:
    """Returns the routed experts of tokens `first` to `end`.

    A branch's last token is never read, so it has no row. `verifiers` wants one, and the row before stands in.
    """
    rows, *shape = experts.shape
    size = len(experts.data) // rows
    data = experts.data[first * size : end * size] + (experts.data[-size:] if end > rows else b"")
    return {"__nd__": True, "dtype": experts.dtype, "shape": [end - first, *shape], "data": data}


def _message(message: Message) -> Record:
    """Fits a message to `verifiers`' types: four roles, text and images. The tokens are not made from this."""
    role, content = message.get("role"), message.get("content") or ""
    if not isinstance(content, str):
        content = [part for part in content if part.get("type") in ("text", "image_url")]
    if role == "tool":
        call_id = message.get("tool_call_id") or ""
        return {"role": role, "content": content, "tool_call_id": call_id, "name": message.get("name")}
    if role != "assistant":
        return {"role": "system" if role in ("system", "developer") else "user", "content": content}
    calls = [{"id": call.get("id") or "", **call["function"]} for call in message.get("tool_calls") or ()]
    return {
        "role": role,
        "content": content if isinstance(content, str) else "".join(part.get("text", "") for part in content),
        "reasoning_content": message.get("reasoning_content"),
        "tool_calls": calls or None,
    }


def _timing(timing: Timing) -> Record:
    spans: Record = {"start": timing.start}
    now = timing.start
    stages = {"setup": timing.setup, "agent": timing.run, "finalize": timing.finalize, "scoring": timing.score}
    for name, seconds in stages.items():
        spans[name] = {"start": now, "end": now + seconds}
        now += seconds
    spans["agent"] |= {"model": {"duration": timing.model}, "harness": {"duration": timing.run - timing.model}}
    return spans
