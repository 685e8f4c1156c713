import openai
import pytest

from intarsia.server.settings import Settings
from tests.support.serving import serve_in_thread


@pytest.fixture(scope="session")
def url(shared_llm):
    with serve_in_thread(
        shared_llm._service, Settings(["tiny", "alias"], enable_prompt_tokens_details=True)
    ) as address:
        yield address


@pytest.fixture
def complete(url, llm):
    """The openai client's `completions.create`, greedy, with vLLM's extra fields as keywords too."""
    standard = {
        "prompt",
        "stream",
        "stream_options",
        "n",
        "max_tokens",
        "logprobs",
        "echo",
        "stop",
        "temperature",
        "model",
    }

    def call(**fields):
        fields = {"model": "tiny", "prompt": None, "temperature": 0, "max_tokens": 6, "return_token_ids": True} | fields
        extra = {name: fields.pop(name) for name in fields.keys() - standard}
        return client.completions.create(**fields, extra_body=extra)

    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        yield call
