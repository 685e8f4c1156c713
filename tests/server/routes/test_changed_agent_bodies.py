"""Agents' bodies with a few values changed at random get an answer or a refusal, never a 500."""

import json
import os
import random

import httpx
import pytest

from intarsia.server.settings import Settings
from tests.reliability.test_changed_bodies import ROWS, changed
from tests.support.serving import serve_in_thread

SCHEMA = {"type": "object", "properties": {"a": {"enum": [1]}}}
TOOL = {"name": "f", "description": "a", "input_schema": SCHEMA, "strict": True, "defer_loading": True}
TEXT = {"type": "text", "text": "a"}
DOCUMENT = {"type": "document", "title": "a", "source": {"type": "text", "data": "a"}}
FOUND = [TEXT, {"type": "tool_reference", "tool_name": "f"}]
PROMPT = {
    "system": [TEXT],
    "messages": [
        {"role": "user", "content": [DOCUMENT, {"type": "prompt_embeds", "data": ROWS}]},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}, TEXT]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "is_error": True, "content": FOUND}]},
        {
            "role": "system",
            "clear_at": "never",
            "content": [
                {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "f"}},
                {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": TOOL}},
            ],
        },
    ],
    "tools": [TOOL],
    "tool_choice": {"type": "tool", "name": "f"},
    "thinking": {"type": "enabled", "budget_tokens": 1},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
    "thread": {"type": "create"},
}
CUSTOM = {"type": "custom", "name": "g", "format": {"type": "grammar", "syntax": "regex", "definition": "a"}}
NAMESPACE = {"type": "namespace", "name": "n", "description": "a", "tools": [{"type": "function", "name": "f"}]}
RESPONSE = {
    "input": [
        {"type": "additional_tools", "tools": [CUSTOM]},
        {"type": "tool_search_call", "call_id": "1", "arguments": {"a": 1}},
        {"type": "tool_search_output", "call_id": "1", "tools": [NAMESPACE]},
        {"type": "custom_tool_call", "call_id": "2", "namespace": "n", "name": "g", "input": "a"},
        {"type": "custom_tool_call_output", "call_id": "2", "output": "a"},
    ],
    "tools": [CUSTOM, NAMESPACE, {"type": "tool_search", "execution": "client"}, {"type": "web_search"}],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "tool_search"}]},
    "text": {"verbosity": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
    "reasoning": {"effort": "max"},
    "truncation": "auto",
    "max_output_tokens": 2,
}
BODIES = [
    ("v1/messages", PROMPT | {"max_tokens": 2, "stop_sequences": ["a"], "stream": True, "truncate_prompt_tokens": 99}),
    ("v1/messages/count_tokens", PROMPT),
    ("v1/responses", RESPONSE),
]


@pytest.mark.slow
def test_changed_bodies_of_agents(start):
    # No URL can leave the machine, since the one host that is allowed is in none of them.
    llm = start(reasoning_parser="qwen3", allowed_media_domains=["none"])
    settings = Settings(["tiny"], tool_call_parser="hermes", enable_auto_tool_choice=True)
    draw = random.Random(os.environ.get("SEED", 0))
    headers = {"OpenResponses-Version": "latest"}
    with serve_in_thread(llm._service, settings) as url, httpx.Client(base_url=url, headers=headers) as client:
        for route, body in BODIES:
            assert client.post(route, json=body).raise_for_status()
        faults = []
        for route, body in draw.choices(BODIES, k=int(os.environ.get("BODIES", 200))):
            content = json.dumps(changed(body, draw))
            try:
                assert client.post(route, content=content).status_code in (200, 400, 404, 413)
            except (AssertionError, httpx.TransportError):
                faults.append((route, content.replace(ROWS, "ROWS")))
        assert faults == []
