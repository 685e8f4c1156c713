"""prime-rl's client library, renderers, samples by token id from the real SmolLM2."""

import asyncio

import numpy as np
import openai
import pytest
import transformers

from tests.support.reference import REAL_MODEL, TOLERANCE, Reference

pytestmark = pytest.mark.clients


def generate(url, question, **options):
    import renderers
    import renderers.client

    async def call():
        renderer = renderers.create_renderer(transformers.AutoTokenizer.from_pretrained(REAL_MODEL))
        messages = [{"role": "user", "content": question}]
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused") as client:
            return await renderers.client.generate(
                client=client, renderer=renderer, messages=messages, model=REAL_MODEL, **options
            )

    return asyncio.run(call())


def test_a_rollout_has_the_logprobs_of_transformers(url):
    params = {"temperature": 0.2, "seed": 0, "max_tokens": 40, "top_k": -1, "min_p": 0.0}
    result = generate(url, "What is the capital of France?", sampling_params=params, cache_salt="step-1")
    assert "Paris" in result["content"] and result["finish_reason"] == "stop"
    tokens = result["completion_ids"]
    assert result["usage"]["completion_tokens"] == len(tokens)

    reference = Reference(REAL_MODEL)
    logits = reference.logits(reference.embed(result["prompt_ids"] + tokens[:-1]))[-len(tokens) :]
    expected = (logits / 0.2).log_softmax(-1)[range(len(tokens)), tokens]
    np.testing.assert_allclose(result["completion_logprobs"], expected, 0, TOLERANCE)


def test_the_client_learns_the_context_length(url):
    from renderers.client import OverlongPromptError

    with pytest.raises(OverlongPromptError, match=r"\(128\)"):
        generate(url, "word " * 200)
