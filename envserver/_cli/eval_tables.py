"""The tables that `envserver eval` prints when it ends."""

from envserver._cli.terminal import clipped, table
from envserver._evaluation.summary import Summary
from envserver.protocol.output import Message, RolloutOutput


def sample_table(output: RolloutOutput) -> str:
    def last(messages: list[Message], role: str) -> object:
        return next((message.get("content") for message in reversed(messages) if message.get("role") == role), None)

    rows = [
        ("one rollout", f"of task {output.example_id}, with reward {output.reward:.3f}"),
        ("prompt", last(output.prompt, "user")),
        ("reply", last(output.completion, "assistant")),
        ("answer", output.answer),
        *((f"state {name}", value) for name, value in output.state.items()),
    ]
    return table([(name, clipped(str(value))) for name, value in rows if value is not None])


def summary_table(summary: Summary, taskset: str, model: str) -> str:
    reward = "-" if summary.reward is None else f"{summary.reward:.3f}"
    if summary.reward_standard_error is not None:
        reward += f" +/- {summary.reward_standard_error:.3f} (standard error)"
    return table(
        [
            ("taskset", taskset),
            ("model", model),
            ("tasks", str(summary.tasks)),
            ("rollouts", f"{summary.rollouts} ({summary.scored} scored)"),
            ("reward", reward),
            *((f"pass@{k}", f"{chance:.3f}") for k, chance in summary.pass_at_k.items()),
            ("errors", _percent(summary.error_rate)),
            ("truncated", _percent(summary.truncation_rate)),
            *((f"metric {name}", f"{mean:.3f}") for name, mean in summary.metrics.items()),
            *(
                (f"error {kind}", clipped(f"{seen.count} x {seen.sample}", 300))
                for kind, seen in summary.errors.items()
            ),
        ]
    )


def _percent(rate: float | None) -> str:
    return "-" if rate is None else f"{rate:.1%}"
