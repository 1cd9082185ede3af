"""The tables that `envserver eval` prints when it ends."""

from envserver._cli.terminal import clipped, table
from envserver._evaluation.summary import AgentSummary, Summary
from envserver.protocol.output import POLICY, Message, RolloutOutput


def sample_table(output: RolloutOutput) -> str:
    def last(messages: list[Message], role: str) -> object:
        return next((message.get("content") for message in reversed(messages) if message.get("role") == role), None)

    named, messages = output.rewards.keys() != {POLICY}, output.prompt + output.completion
    rewards = ", ".join(f"{reward:.3f}" + f" for {agent}" * named for agent, reward in output.rewards.items())
    replies = {f"reply of {turn.agent}": messages[turn.message].get("content") for turn in output.trajectory if named}
    rows = [
        ("one rollout", f"of task {output.example_id}, with reward {rewards}"),
        ("prompt", last(output.prompt, "user")),
        *(replies.items() if named else [("reply", last(output.completion, "assistant"))]),
        *((f"{name} said", last(agent.messages, "assistant")) for name, agent in output.untrained.items()),
        ("answer", output.answer),
        *((f"state {name}", value) for name, value in output.state.items()),
    ]
    return table([(name, clipped(str(value))) for name, value in rows if value is not None])


def summary_table(summary: Summary, taskset: str, model: str) -> str:
    scores: dict[str, Summary | AgentSummary] = {f" of {name}": agent for name, agent in summary.agents.items()}
    return table(
        [
            ("taskset", taskset),
            ("model", model),
            ("tasks", str(summary.tasks)),
            ("rollouts", f"{summary.rollouts} ({summary.scored} scored)"),
            *(row for whose, score in (scores or {"": summary}).items() for row in _score_rows(score, whose)),
            ("errors", _percent(summary.error_rate)),
            ("truncated", _percent(summary.truncation_rate)),
            *((f"metric {name}", f"{mean:.3f}") for name, mean in summary.metrics.items()),
            *(
                (
                    f"untrained {name}",
                    f"{use.calls} calls, {use.prompt_tokens} tokens read, {use.completion_tokens} sampled",
                )
                for name, use in summary.untrained.items()
            ),
            *(
                (f"error {kind}", clipped(f"{seen.count} x {seen.sample}", 300))
                for kind, seen in summary.errors.items()
            ),
        ]
    )


def _score_rows(score: Summary | AgentSummary, whose: str) -> list[tuple[str, str]]:
    reward = "-" if score.reward is None else f"{score.reward:.3f}"
    if score.reward_standard_error is not None:
        reward += f" +/- {score.reward_standard_error:.3f} (standard error)"
    return [
        (f"reward{whose}", reward),
        *((f"pass@{k}{whose}", f"{chance:.3f}") for k, chance in score.pass_at_k.items()),
    ]


def _percent(rate: float | None) -> str:
    return "-" if rate is None else f"{rate:.1%}"
