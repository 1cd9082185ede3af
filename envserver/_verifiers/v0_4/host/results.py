"""Reads a finished episode as rewards by agent, or as a fault."""

from typing import Any

from envserver._verifiers.v0_4.host.link import Playing

_FAULTS = {
    "SandboxError": "SandboxError",
    "ToolsetError": "ToolServerError",
    "ProviderError": "ToolServerError",  # a seat's own endpoint: the worker knows of its own engine's faults
}
_OWN_TIMEOUTS = {"setup_timeout": "TasksetError", "finalize_timeout": "TasksetError", "scoring_timeout": "ScoringError"}
"""These end one of their traces in good order, with the rewards that it has so far."""


def result(episode: Any, playing: Playing) -> dict[str, Any]:
    if fault := playing.fault or _fault(episode, playing):
        return {"fault": fault}
    return {"runs": {name: _run(trace) for name, trace in playing.traces.items()}}


def _run(trace: Any) -> dict[str, Any]:
    scores = {name: reward.score for name, reward in trace.rewards.items()}
    return {
        "reward": trace.reward,
        "metrics": {name: value for name, value in (trace.metrics | scores).items() if value is not None},
        "info": trace.info,
        "stop_condition": trace.stop_condition,
        "is_truncated": trace.is_truncated,
    }


def _fault(episode: Any, playing: Playing) -> tuple[str, str] | None:
    for name, trace in playing.traces.items():
        unscored = [reward for reward, score in trace.rewards.items() if score is None]
        if not trace.ok and trace.errors:
            error = trace.errors[-1]
            was_scoring = trace.timing.scoring.start
            return _FAULTS.get(error.type, "ScoringError" if was_scoring else "TasksetError"), error.message
        if trace.stop_condition in _OWN_TIMEOUTS:
            return _OWN_TIMEOUTS[trace.stop_condition], f"{name} ended in a {trace.stop_condition}"
        if unscored:
            return "ScoringError", f"{name} was given no score for {', '.join(unscored)}"
    if episode.errors:
        return "TasksetError", episode.errors[-1].message
    if not episode.ok or len(episode.traces) != len(playing.traces):
        return "TasksetError", "the environment left a run of one of its agents unfinished"
    return None
