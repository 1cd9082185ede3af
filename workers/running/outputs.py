"""Turns a finished rollout into the `RolloutOutput` that a trainer gets, and that into bytes."""

from collections.abc import Iterable, Mapping
from typing import Any

from envserver.protocol.framing import encode
from envserver.protocol.messages import MAX_RESULT_BYTES
from envserver.protocol.output import Message, RolloutError, RolloutOutput, Transcript, Turn
from envserver.workers.authoring.rollout import Rollout
from envserver.workers.errors import ResultTooLarge, RolloutFault, TasksetError
from envserver.workers.serializable import to_serializable
from envserver.workers.session.graph import ROOT
from envserver.workers.session.trace import Trace

_LONGEST_MESSAGE = 8000
SELF_CANCELLED = TasksetError("code in this rollout cancelled its own asyncio task")


def write_traces(output: RolloutOutput, traces: Iterable[Trace], turns: list[Turn]) -> None:
    """Write the trained agents' messages as one list, agent after agent, and each untrained one's apart."""
    messages: list[Message] = []
    parents: list[int] = []
    forked, forks, drifts, versions = False, 0, 0, []
    for trace in traces:
        graph, offset = trace.graph, len(messages)
        if not trace.is_trained:
            output.untrained[trace.agent] = Transcript(
                trace.untrained_model, graph.messages, graph.parents, trace.turns
            )
            continue
        if offset:
            messages = messages + graph.messages
            parents = parents + [parent if parent == ROOT else parent + offset for parent in graph.parents]
            for turn in turns:
                turn.message += offset if turn.agent == trace.agent else 0
        else:
            messages, parents, prompt_length = graph.messages, graph.parents, trace.prompt_length
        output.branches = trace.branches
        output.oai_tools = output.oai_tools or trace.tools
        forked |= graph.forked or len(messages) > offset > 0
        forks, drifts = forks + trace.forks, drifts + trace.drifts
        if trace.oldest_version is not None:
            versions.append(trace.oldest_version)
    if messages:
        output.prompt, output.completion = messages[:prompt_length], messages[prompt_length:]
    output.parents = parents if forked else None
    output.trajectory = turns
    output.policy_version = min(versions, default=0)
    if len(turns) > 1 and output.branches:
        output.metrics = {"forks": float(forks), "drifts": float(drifts)}


def write_replay(output: RolloutOutput, has_diverged: bool) -> None:
    """Drop the branches that hold only replayed tokens: a trainer that averages over a branch would divide by 0."""
    kept = sorted({turn.branch for turn in output.trajectory if not turn.replayed and turn.branch is not None})
    output.branches = [output.branches[index] for index in kept]
    for turn in output.trajectory:
        turn.branch = kept.index(turn.branch) if turn.branch in kept else None
    output.metrics["diverged"] = float(has_diverged)


def write_rollout(output: RolloutOutput, rollout: Rollout, state_columns: list[str]) -> None:
    output.is_truncated = rollout.is_truncated
    output.stop_condition = rollout.stop_condition
    if rollout.info:
        info = to_serializable(rollout.info)
        output.info = info if isinstance(info, dict) else {"info": info}
    if state_columns:
        output.state = _columns(rollout.state, state_columns)


def encode_outputs(outputs: list[RolloutOutput]) -> bytes:
    """Encode a payload that a client can always read, changing `outputs` if that is needed."""
    try:
        payload = encode(outputs)
    except (TypeError, ValueError, OverflowError, RecursionError):  # a harness or a tool put something odd in a message
        for output in outputs:
            for name in ("prompt", "completion", "oai_tools", "metrics", "stop_condition"):
                setattr(output, name, to_serializable(getattr(output, name)))
            for transcript in output.untrained.values():
                transcript.messages = to_serializable(transcript.messages)
        payload = encode(outputs)
    if len(payload) <= MAX_RESULT_BYTES:
        return payload
    fault = ResultTooLarge(f"the result is {len(payload) >> 20} MiB, and the limit is {MAX_RESULT_BYTES >> 20} MiB")
    outputs[:] = [
        RolloutOutput(
            rollout_id=output.rollout_id,
            group_id=output.group_id,
            example_id=output.example_id,
            task=output.task,
            attempt=output.attempt,
            errors=[as_error(fault, "delivery")],
        )
        for output in outputs
    ]
    return encode(outputs)


def as_error(fault: RolloutFault, stage: str) -> RolloutError:
    return RolloutError(fault.type_name, to_serializable(str(fault)[:_LONGEST_MESSAGE]), stage)


def _columns(state: Any, names: list[str]) -> dict[str, Any]:
    """Pick the named fields of the state. One that this rollout never set is None."""
    if isinstance(state, Mapping):
        return {name: to_serializable(state.get(name)) for name in names}
    return {name: to_serializable(getattr(state, name, None)) for name in names}
