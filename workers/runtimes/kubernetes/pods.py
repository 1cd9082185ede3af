"""Writes the manifest of a sandbox's pod, and reads what its status means. There is no I/O here."""

import math
from typing import Any

from envserver.workers.errors import SandboxError
from envserver.workers.runtimes.base import FEW_CAPABILITIES, NoCapacity, Sandbox

Json = dict[str, Any]

CONTAINER = "sandbox"

_HOPELESS = ("ErrImageNeverPull", "InvalidImageName", "CreateContainerConfigError")
_FAILING = ("ImagePullBackOff", "CreateContainerError", "RunContainerError")
_OVER_OWN_DISK = ("exceeded its local ephemeral storage limit", "exceeds the total limit of containers")


def manifest(name: str, sandbox: Sandbox, lease: float, template: Json) -> Json:
    """Return a pod for `sandbox`. The template can change the defaults, but not what the sandbox depends on."""
    seconds = math.ceil(lease)
    limits = {
        "cpu": sandbox.cpus and f"{math.ceil(sandbox.cpus * 1000)}m",
        "memory": sandbox.memory and str(int(sandbox.memory)),
        "ephemeral-storage": sandbox.disk and str(int(sandbox.disk)),
    }
    security: Json = {"allowPrivilegeEscalation": False}
    if not sandbox.usual_capabilities:
        security["capabilities"] = {"drop": ["ALL"], "add": list(FEW_CAPABILITIES)}
    own_container = {
        "name": CONTAINER,
        "image": sandbox.image,
        "command": ["sleep", str(seconds)],  # the first process gets no signal that it does not handle
        "resources": {"limits": {kind: limit for kind, limit in limits.items() if limit}},
    }
    first, *sidecars = template.get("spec", {}).get("containers") or [{}]
    defaults = {
        "metadata": {"annotations": {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}},
        "spec": {"hostname": "sandbox", "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}}},
    }
    network = "open" if sandbox.network == "open" else "none"
    own = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": {**_labels("sandbox"), "envserver/network": network}},
        "spec": {
            "containers": [_merged({"securityContext": security}, first, own_container), *sidecars],
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "restartPolicy": "Never",
            "activeDeadlineSeconds": seconds,
            "terminationGracePeriodSeconds": 0,
        },
    }
    return _merged(defaults, template, own)


def owner_job(image: str, timeout: float) -> Json:
    """Return a Job that runs no pod, and that the cluster deletes after `timeout` seconds."""
    never_run = {"restartPolicy": "Never", "containers": [{"name": "unused", "image": image}]}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"generateName": "envserver-owner-", "labels": _labels("sandbox-owner")},
        "spec": {
            "parallelism": 0,
            "completions": 1,
            "activeDeadlineSeconds": math.ceil(timeout),
            "ttlSecondsAfterFinished": 0,
            "template": {"spec": never_run},
        },
    }


def has_started(pod: Json | None) -> bool:
    """Return True once the sandbox's container runs. Raise SandboxError if it never will."""
    if pod is None or was_disrupted(pod):
        raise SandboxError("the pod was removed as it started")
    state, status = _state(pod), pod["status"]
    if waiting := state.get("waiting"):
        if (reason := waiting.get("reason")) in (*_HOPELESS, *_FAILING):
            raise SandboxError(f"the pod cannot start: {waiting.get('message')}", retryable=reason in _FAILING)
    elif status.get("reason", "").startswith("OutOf"):  # the node filled up before the pod reached it
        raise NoCapacity(status.get("message", status["reason"]))
    elif has_ended(pod):
        ended = state.get("terminated") or status
        raise SandboxError(f"the pod ended as it started: {ended.get('message') or ended.get('reason')}")
    return "running" in state


def why_unschedulable(pod: Json | None) -> str | None:
    conditions = pod["status"].get("conditions", ()) if pod else ()
    return next((one.get("message") for one in conditions if one.get("reason") == "Unschedulable"), None)


def was_disrupted(pod: Json) -> bool:
    """Return True if the pod was deleted, pre-empted, or evicted for its node's sake."""
    conditions = pod["status"].get("conditions", ())
    is_target = any(one["type"] == "DisruptionTarget" and one["status"] == "True" for one in conditions)
    return bool(pod["metadata"].get("deletionTimestamp")) or is_target


def has_ended(pod: Json) -> bool:
    return pod["status"].get("phase") in ("Succeeded", "Failed") or "terminated" in _state(pod)


def passed_own_limit(pod: Json) -> bool:
    """Return True if the pod ended because it used more memory or disk than it was given."""
    if was_disrupted(pod):
        return False
    message = pod["status"].get("message", "")
    return _state(pod).get("terminated", {}).get("reason") == "OOMKilled" or any(s in message for s in _OVER_OWN_DISK)


def lacks_files(exec_status: Json | None) -> bool:
    """Return True if a program could not be run in a pod for want of a file, or ran there and gave up."""
    if exec_status is None:
        return False
    message = exec_status.get("message", "").lower()
    has_run = exec_status.get("reason") == "NonZeroExitCode"
    return has_run or any(sign in message for sign in ("no such file", "permission denied", "not a directory"))


def _state(pod: Json) -> Json:
    return next((one["state"] for one in pod["status"].get("containerStatuses", ()) if one["name"] == CONTAINER), {})


def _labels(component: str) -> dict[str, str]:
    return {"app.kubernetes.io/name": "envserver", "app.kubernetes.io/component": component}


def _merged(*layers: Json) -> Json:
    """Merge mappings key by key, at any depth. Of other values, lists among them, the last wins."""
    result: Json = {}
    for layer in layers:
        for key, value in layer.items():
            result[key] = _merged(result.get(key) or {}, value) if isinstance(value, dict) else value
    return result
