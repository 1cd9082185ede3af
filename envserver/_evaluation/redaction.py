"""Takes secrets out of the settings that are saved with a run."""

import re
from typing import Any

_SECRET_NAME = r"(?:api[-_]?key|key|token|secret|password|passwd|credentials?|auth|authorization)"
_SECRET_OPTION = re.compile(rf"(.*[-_])?({_SECRET_NAME}|env|headers)", re.IGNORECASE)
_SECRET_IN_TEXT = re.compile(
    rf"(?<=://)[^/?#\s]+(?=@)|(?P<name>(?<![a-z]){_SECRET_NAME}=|-{_SECRET_NAME} +)[^&\s]+", re.IGNORECASE
)


def redact(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            name: "***" if inner and _SECRET_OPTION.fullmatch(name) else redact(inner) for name, inner in value.items()
        }
    if isinstance(value, list):
        return [redact(inner) for inner in value]
    return _SECRET_IN_TEXT.sub(r"\g<name>***", value) if isinstance(value, str) else value
