"""vLLM masks the logits with a grammar before it takes its raw logprobs, so they are over the allowed tokens alone.

No reply says that a grammar applied. It is told from the request, and from whether the reply calls a tool.
"""

from typing import Any

_GRAMMAR_FIELDS = ("structured_outputs", "json_schema", "regex", "ebnf", "structural_tag")


def may_have_grammar(request: dict[str, Any], calls_a_tool: bool) -> bool:
    sampling = request.get("sampling_params") or request
    if any(each.get(name) for each in _listed(sampling) for name in _GRAMMAR_FIELDS):
        return True
    if (request.get("response_format") or {}).get("type") not in (None, "text"):
        return True
    tools, tool_choice = request.get("tools"), request.get("tool_choice") or "auto"
    if not tools or tool_choice == "none":
        return False
    # A server's flag or its tool parser can put any tool call under a grammar.
    if calls_a_tool or tool_choice != "auto" or request.get("parallel_tool_calls") is False:
        return True
    return any((tool.get("function") or {}).get("strict") for tool in tools)


def _listed(sampling: Any) -> list[dict[str, Any]]:
    """A batch of SGLang's may have parameters for each prompt."""
    return sampling if isinstance(sampling, list) else [sampling]
