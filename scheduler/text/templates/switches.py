"""The variables that turn a template's thought on and off."""

import re
from collections.abc import Mapping
from typing import Any

_READS_THINKING = re.compile(r"(?<![\w.])thinking is defined")


def has_thinking_switch(template: str) -> bool:
    return "enable_thinking" in template or bool(_READS_THINKING.search(template))


def with_thinking_switch(variables: Mapping[str, Any], template: str) -> dict[str, Any]:
    """Clients send `enable_thinking` to any model, and DeepSeek's and Kimi's templates call that switch `thinking`."""
    if "enable_thinking" in variables and _READS_THINKING.search(template):
        return {"thinking": variables["enable_thinking"], **variables}
    return dict(variables)
