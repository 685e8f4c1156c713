import pytest


@pytest.fixture(scope="session")
def thinking_llm(start):
    """Has a reasoning parser, and a template that shows tools, reasoning and calls in few tokens."""
    template = (
        "{% for t in tools or [] %}{{ t.function.parameters.properties | list }}{{ t.function.name }}{% endfor %}"
        "{% for m in messages %}{{ m.reasoning }}{{ m.content }}"
        "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}"
    )
    return start(reasoning_parser="qwen3", chat_template=template)
