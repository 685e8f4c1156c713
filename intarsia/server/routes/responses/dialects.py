"""Writes the parts of a response that repeat its request, and those on which OpenAI and Open Responses disagree.

A response keeps to both wherever it can. Elsewhere it follows OpenAI, unless the client has sent `VERSION_HEADER`.
"""

from intarsia.server.routes.responses.request import ResponseRequest
from intarsia.server.routes.responses.tools import HOSTED_TOOLS
from intarsia.server.routes.translated.request import Object, without_nulls

VERSION_HEADER = "OpenResponses-Version"
OPEN_EVENT_TYPES = {
    "response.reasoning_text.delta": "response.reasoning.delta",
    "response.reasoning_text.done": "response.reasoning.done",
}
_NEAREST_OPEN_EFFORTS = {"minimal": "low", "max": "xhigh"}
_AS_SENT = {
    "instructions",
    "previous_response_id",
    "max_output_tokens",
    "max_tool_calls",
    "reasoning",
    "tool_choice",
    "parallel_tool_calls",
    "truncation",
    "metadata",
    "prompt_cache_key",
    "safety_identifier",
}


def echoed_fields(request: ResponseRequest, is_open_responses: bool) -> Object:
    """Returns the request's options, with a value for each that the schemas require and the client left out."""
    fields = request.model_dump(include=_AS_SENT)
    fields["top_logprobs"] = request.top_logprobs or 0
    fields["tools"] = [_echoed_tool(tool) for tool in request.tools if tool.get("type") not in HOSTED_TOOLS]
    if isinstance(request.tool_choice, dict) and request.tool_choice.get("type") == "allowed_tools":
        fields["tool_choice"] = {"mode": "auto"} | without_nulls(request.tool_choice)

    text_format = (request.text and request.text.format) or {"type": "text"}
    if text_format.get("type") == "json_schema":
        text_format = {"name": "response", "description": None, "strict": True} | without_nulls(text_format)
        if is_open_responses:
            text_format["schema"] = None  # That specification allows no other value here.
    fields["text"] = {"format": text_format}

    if is_open_responses and (reasoning := fields["reasoning"]):
        reasoning["effort"] = _NEAREST_OPEN_EFFORTS.get(reasoning["effort"], reasoning["effort"])
    return fields


def _echoed_tool(tool: Object) -> Object:
    if tool.get("type") != "function":
        return tool
    return {"description": None, "parameters": None, "strict": False} | without_nulls(tool)
