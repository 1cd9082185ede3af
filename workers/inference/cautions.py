"""Words what start-up found out about an inference server, for its log and for `envserver check`."""

from envserver.protocol.catalog import Endpoint

LOGPROBS_MODES = {
    "raw": "from before temperature, so they are the sampler's only at temperature 1 with no top-p, top-k or penalty",
    "processed": "from after temperature, so the trainer has to apply the same temperature",
}


def path_taken(endpoint: Endpoint) -> str:
    """Say which calls take token-in, and why the others do not. Empty if no choice was made."""
    if endpoint.token_in == "always":
        return "every rollout takes token-in"
    rollouts, risk = (
        ("rollouts", "get no token ids") if endpoint.ids_need_token_in else ("multi-turn rollouts", "may drift")
    )
    if endpoint.why_chat:
        is_partial = endpoint.token_in == "without tools"
        calls = f"{rollouts} take token-in, but calls with tools" if is_partial else rollouts
        return f"{calls} take the chat route, and {risk}: {endpoint.why_chat}"
    if endpoint.token_in in ("multi-turn", "without tools"):
        return f"{rollouts} take token-in, unless they have images: prompts render here as they do in the engine"
    return ""


def training_cautions(endpoint: Endpoint) -> list[str]:
    """List what does no harm to an evaluation, but would spoil training without any error."""
    is_sglang, found = endpoint.engine == "sglang", []
    if endpoint.logprobs_mode == "raw":
        remedy = "unset SGLANG_RETURN_ORIGINAL_LOGPROB" if is_sglang else "--logprobs-mode processed_logprobs"
        found.append(f"logprobs are raw: {LOGPROBS_MODES['raw']}; the engine's remedy is {remedy}")
    if endpoint.obeys_seeds is False:
        found.append("seeds do nothing" + (": SGLang needs --enable-deterministic-inference" if is_sglang else ""))
    if endpoint.weight_versions is False:
        found.append(
            "the engine reports no weight versions, so a call that is frozen through an update keeps its first "
            "version, and a restart on old weights goes unnoticed"
        )
    if endpoint.is_routed:
        found.append(
            "SGLang's router drops logit_bias, routed experts, sampling masks and the chat route's ids: "
            "give --inference-url its workers instead, as A,B"
        )
    return found
