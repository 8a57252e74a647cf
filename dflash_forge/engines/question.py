"""What a chat request asks: the same for a server and for a chat template here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

# vLLM refuses a request with any other. A template's own levels go in its options alone.
_USUAL_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


class Question(NamedTuple):
    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] = ()
    template_kwargs: Mapping[str, Any] = {}

    @property
    def fields(self) -> dict[str, Any]:
        """Of a request. For gpt-oss, vLLM applies no template, and reads the effort from here."""
        effort = self.template_kwargs.get("reasoning_effort")
        fields = {
            "messages": [{**each, **reasoning_of(each)} for each in self.messages],
            "tools": list(self.tools),
            "chat_template_kwargs": dict(self.template_kwargs),
            "reasoning_effort": effort in _USUAL_EFFORTS and effort,
        }
        return {name: value for name, value in fields.items() if value}


def reasoning_of(message: Mapping[str, Any]) -> dict[str, Any]:
    """Under both of its names, since each engine, release and template reads one."""
    reasoning = message.get("reasoning") or message.get("reasoning_content")
    return {"reasoning": reasoning, "reasoning_content": reasoning} if reasoning else {}
