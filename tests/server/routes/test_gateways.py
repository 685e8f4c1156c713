"""What gateways and their clients ask of the server: priorities, the tokenizer, and the metrics that they route by."""

import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from intarsia import InputError, SamplingParams
from intarsia.server.settings import Settings
from tests.support.serving import read_metrics, serve_in_thread, slowed, wait_for
from tests.support.speculation import ngram_drafts
from tests.support.tiny import HIDDEN

DRAFTING = ngram_drafts(3)
ADAPTER = {
    f"base_model.model.model.layers.0.self_attn.q_proj.lora_{side}.weight": np.zeros(shape, np.float32)
    for side, shape in (("A", (2, HIDDEN)), ("B", (HIDDEN, 2)))
}


@pytest.fixture(scope="module")
def routed(start):
    return start(scheduling_policy="priority", max_num_seqs=1, enable_lora=True, speculative_config=DRAFTING)


@pytest.fixture(scope="module")
def routed_url(routed):
    with serve_in_thread(routed._service, Settings(["tiny"], return_tokens_as_token_ids=True)) as url:
        yield url


def complete(url, **body):
    return httpx.post(f"{url}/v1/completions", json={"prompt": "a", "max_tokens": 1} | body, timeout=60).json()


def sample_of(url, name):
    [family] = [one for one in text_string_to_metric_families(httpx.get(f"{url}/metrics").text) if one.name == name]
    [sample] = family.samples
    return sample


def test_priority_in_python(routed):
    routed._service.control.pause("keep", clear_cache=False)
    with ThreadPoolExecutor() as pool:
        outputs = pool.submit(routed.generate, ["a", "b", "c"], SamplingParams(max_tokens=2), priority=[2, 0, 1])
        wait_for(lambda: routed._service.statistics()["waiting"] == 3)
        routed._service.control.resume()
    assert np.argsort([output.metrics.first_token_ts for output in outputs.result()]).tolist() == [1, 2, 0]
    with pytest.raises(InputError, match="priority must be one for all prompts, or a list of 2"):
        routed.generate(["a", "b"], priority=[1])
    with pytest.raises(InputError, match="priority must be an integer"):
        routed.generate(["a"], priority=["high"])


def test_priority_over_http(routed, routed_url, url):
    routed._service.control.pause("keep", clear_cache=False)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(complete, routed_url, priority=-7)
        [request] = wait_for(lambda: list(routed._service.engine.core.manager.unfinished))
        routed._service.control.resume()
    assert request.priority == -7 and answer.result()["choices"]
    assert "scheduling_policy" in complete(url, priority=1)["error"]["message"]


def test_tokens_are_named_by_id_unless_a_request_says_not_to(routed_url):
    ask = {"logprobs": 0, "allowed_token_ids": [70]}
    assert complete(routed_url, **ask)["choices"][0]["logprobs"]["tokens"] == ["token_id:70"]
    [choice] = complete(routed_url, return_tokens_as_token_ids=False, **ask)["choices"]
    assert choice["logprobs"]["tokens"] == [choice["text"]]


def test_tokenizer_info(url, llm):
    info, tokenizer = httpx.get(f"{url}/tokenizer_info").json(), llm.get_tokenizer()
    assert (info["eos_token"], info["chat_template"]) == (tokenizer.eos_token, tokenizer.chat_template)
    assert info["tokenizer_class"]


def test_the_caches_settings(url, llm):
    sample = sample_of(url, "vllm:cache_config_info")
    assert (sample.value, sample.labels["block_size"], sample.labels["enable_prefix_caching"]) == (1, "4", "True")
    assert int(sample.labels["num_gpu_blocks"]) == llm._service.limits.pages


def test_drafts_are_counted(routed_url):
    complete(routed_url, prompt=[70] * 8, allowed_token_ids=[70], max_tokens=9)
    counts = read_metrics(routed_url)
    assert 0 < counts["vllm:spec_decode_num_drafts_total"] < counts["vllm:spec_decode_num_draft_tokens_total"]


def test_the_adapters_of_running_and_waiting_requests(routed, routed_url):
    def labels():
        sample = sample_of(routed_url, "vllm:lora_requests_info")
        assert abs(sample.value - time.time()) < 600
        return [sample.labels[name] for name in ("max_lora", "running_lora_adapters", "waiting_lora_adapters")]

    for name in "ab":
        routed.load_lora_adapter(name, ADAPTER, config={"r": 2, "lora_alpha": 2, "peft_type": "LORA"})
    with ThreadPoolExecutor() as pool, slowed(routed):
        answers = []
        for name, expected in (("a", ["4", "a", ""]), ("b", ["4", "a", "b"])):
            answers.append(pool.submit(complete, routed_url, model=name, max_tokens=100, min_tokens=100))
            wait_for(lambda expected=expected: labels() == expected)
    assert all(answer.result()["choices"] for answer in answers) and labels() == ["4", "", ""]
