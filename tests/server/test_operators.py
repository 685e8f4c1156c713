"""What a router, a scraper and a proxy see of the server, and the operator's defaults for chats."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from intarsia.server.settings import Settings
from tests.conftest import SMALL
from tests.server.test_operations import stalled
from tests.support.serving import read_metrics, serve_in_thread, wait_for

KEY = {"Authorization": "Bearer key"}


@pytest.fixture(scope="module")
def proxied(shared_llm):
    settings = Settings(
        ["tiny"],
        ["key"],
        public_metrics=True,
        root_path="/llm/",
        trust_request_chat_template=True,
        default_chat_template_kwargs={"enable_thinking": False, "word": "default"},
    )
    with serve_in_thread(shared_llm._service, settings) as url, httpx.Client(base_url=url, timeout=60) as client:
        yield client


def samples_of(url, name):
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics", timeout=60).text)
    return [sample for family in families for sample in family.samples if sample.name == name]


@pytest.mark.parametrize("prefix", ["", "/llm"])
def test_only_health_metrics_and_load_are_public_with_the_prefix_or_without(proxied, prefix):
    paths = ["/health", "/metrics", "/load", "/v1/models", "/docs", "/load_lora_adapter"]
    assert [proxied.get(prefix + path).status_code for path in paths] == [200] * 3 + [401] * 3
    assert proxied.get(f"{prefix}/v1/models", headers=KEY).json()["data"][0]["id"] == "tiny"
    assert "/llm/openapi.json" in proxied.get(f"{prefix}/docs", headers=KEY).text


@pytest.mark.parametrize("root_path", ["llm", "https://a.example/llm", "//llm", "/a b", '/"'])
def test_a_root_path_is_a_plain_path(root_path):
    with pytest.raises(ValueError, match="--root-path must be a plain path"):
        Settings(["tiny"], root_path=root_path)


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({}, "default False"),
        ({"chat_template_kwargs": {"word": "own"}}, "own False"),
        ({"reasoning_effort": "high"}, "default True"),
    ],
)
def test_a_requests_template_variables_win_over_the_servers(proxied, llm, fields, shown):
    template = "{{ messages[0].content }} {{ word }} {{ enable_thinking }}"
    body = {"messages": [{"role": "user", "content": "Hi"}], "chat_template": template, "add_special_tokens": False}
    answer = proxied.post(
        "/v1/chat/completions", json=body | fields | {"max_tokens": 1, "return_token_ids": True}, headers=KEY
    )
    assert llm.get_tokenizer().decode(answer.json()["prompt_token_ids"]) == f"Hi {shown}"


def test_load_counts_requests_and_not_their_samples(url, llm):
    def load():
        return httpx.get(f"{url}/load", timeout=60).json()

    body = {"prompt": "a", "n": 3, "max_tokens": 1}
    with ThreadPoolExecutor() as pool, stalled(llm._service):
        for stream in (False, True):
            pool.submit(httpx.post, f"{url}/v1/completions", json=body | {"stream": stream}, timeout=60)
        wait_for(lambda: llm._service.engine.load()[0] == 6)
        assert load() == {"server_load": 2}
    assert httpx.post(f"{url}/v1/completions", json={}).status_code == 400
    wait_for(lambda: load() == {"server_load": 0})


def test_each_prompt_adds_its_longest_sample_to_the_histogram(url, complete):
    before = read_metrics(url)
    answer = complete(prompt=["a", "b"], n=4, temperature=2, seed=0, max_tokens=20, stop_token_ids=list(range(60)))
    lengths = [len(choice.token_ids) for choice in answer.choices]
    after = read_metrics(url)
    names = [f"vllm:request_max_num_generation_tokens_{part}" for part in ("count", "sum")]
    assert len(set(lengths[:4])) > 1
    assert [after[name] - before[name] for name in names] == [2, max(lengths[:4]) + max(lengths[4:])]


def test_the_caches_size_in_tokens_is_that_of_its_pages(url):
    [info] = samples_of(url, "vllm:cache_config_info")
    assert int(info.labels["kv_cache_size_tokens"]) == int(info.labels["num_gpu_blocks"]) * SMALL["block_size"] > 0


def test_the_state_of_sleep(url, llm):
    def states():
        return {one.labels["sleep_state"] for one in samples_of(url, "vllm:engine_sleep_state") if one.value}

    try:
        llm.sleep()
        assert states() == {"weights_offloaded"}
        llm.wake_up(["weights"])
        assert states() == set()
    finally:
        llm.wake_up()
    assert states() == {"awake"}
