"""Sends the bodies that TRL and prime-rl send."""

import json
from dataclasses import replace

import httpx
import numpy as np
import peft
import pytest
import safetensors.torch

from intarsia.client import encode_rows
from intarsia.server.settings import Settings
from tests.serving.updates.test_updates import retrained
from tests.support.adapted import save_adapter
from tests.support.reference import TOLERANCE
from tests.support.serving import serve_in_thread

IDS = [5, 9, 200, 31, 7]
GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}


def generate(url, **body):
    return httpx.post(f"{url}/inference/v1/generate", json=body, timeout=60)


def greedy_ids(url, **body):
    return generate(url, token_ids=IDS, sampling_params=GREEDY, **body).json()["choices"][0]["token_ids"]


@pytest.fixture(scope="module")
def dev_url(start):
    llm = start(enable_lora=True, max_lora_rank=4, logprobs_mode="processed_logprobs")
    with serve_in_thread(
        llm._service, Settings(["tiny"], server_dev_mode=True, allow_runtime_lora_updating=True)
    ) as at:
        yield at


def test_ids_in_and_ids_out_with_logprobs_named_in_both_ways(url, reference):
    params = GREEDY | {"logprobs": 2, "prompt_logprobs": 1, "output_kind": 2, "top_p": None, "n": 1}
    response = generate(url, token_ids=IDS, sampling_params=params, features=None, request_id="mine")
    answer = response.json()
    [choice] = answer["choices"]
    assert "X-Ignored-Fields" not in response.headers and answer["request_id"] == "mine"
    assert (choice["token_ids"], choice["finish_reason"]) == (reference.generate(reference.embed(IDS), 6), "length")

    expected = reference.logprobs(reference.embed(IDS + choice["token_ids"]))
    for position, (token, entry) in enumerate(zip(choice["token_ids"], choice["logprobs"]["content"], strict=True), 4):
        assert (entry["token"], entry["token_id"], entry["rank"]) == (f"token_id:{token}", token, 1)
        assert [top["token_id"] for top in entry["top_logprobs"]] == np.argsort(-expected[position])[:2].tolist()
        assert entry["logprob"] == pytest.approx(expected[position, token], abs=TOLERANCE)
    # prime-rl takes each position's first entry for the prompt's token.
    assert answer["prompt_logprobs"][0] is None
    for position, entries in enumerate(answer["prompt_logprobs"][1:]):
        token, entry = next(iter(entries.items()))
        assert int(token) == IDS[position + 1]
        assert entry["logprob"] == pytest.approx(expected[position, int(token)], abs=TOLERANCE)


def test_the_generation_config_does_not_shape_a_rollout(url, llm, monkeypatch):
    params = {"seed": 1, "max_tokens": 8, "ignore_eos": True}
    plain = generate(url, token_ids=IDS, sampling_params=params).json()["choices"]
    monkeypatch.setattr(llm._service, "defaults", replace(llm._service.defaults, sampling={"top_k": 1}, is_greedy=True))
    assert generate(url, token_ids=IDS, sampling_params=params).json()["choices"] == plain
    completed = httpx.post(f"{url}/v1/completions", json=params | {"prompt": IDS, "return_token_ids": True})
    assert completed.json()["choices"][0]["token_ids"] != plain[0]["token_ids"]


def test_rows_whole_or_between_ids_and_streamed(url, reference):
    rows = reference.random_rows(7)
    whole = generate(url, prompt_embeds=encode_rows(rows), sampling_params=GREEDY).json()
    assert whole["choices"][0]["token_ids"] == reference.generate(rows, 6)

    parts = [{"type": "token_ids", "token_ids": IDS}, {"type": "prompt_embeds", "data": encode_rows(rows)}]
    stream = generate(url, prompt_parts=parts, sampling_params=GREEDY, stream=True, return_token_ids=True)
    *events, done = [line.removeprefix("data: ") for line in stream.iter_lines() if line]
    chunks = [json.loads(event) for event in events]
    assert done == "[DONE]" and chunks[0]["prompt_token_ids"] == IDS + [0] * 7
    tokens = [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]
    assert tokens == reference.generate(reference.rows(IDS, rows), 6)


def test_without_max_tokens_the_context_is_the_limit(url, llm):
    answer = generate(url, token_ids=IDS, sampling_params={"ignore_eos": True, "n": 2}).json()
    assert [len(choice["token_ids"]) for choice in answer["choices"]] == [llm.model_config.max_model_len - len(IDS)] * 2


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({}, "token_ids"),
        ({"token_ids": IDS, "features": {"mm_hashes": {}}}, "features"),
        ({"token_ids": IDS, "content_parts": [{"type": "image_url"}]}, "content_parts"),
        ({"token_ids": IDS, "prompt": "a"}, "token_ids"),
        ({"token_ids": IDS, "sampling_params": [1]}, "sampling_params"),
        ({"token_ids": IDS, "sampling_params": {"stream": True}}, "sampling_params"),
        ({"token_ids": IDS, "seed": 1, "sampling_params": {"seed": 2}}, "sampling_params"),
        ({"token_ids": IDS, "sampling_params": {"temperature": -1}}, "temperature"),
        ({"token_ids": IDS, "sampling_params": {"logits_processors": ["x"]}}, "logits_processors"),
    ],
)
def test_a_bad_body_is_refused_by_field(url, body, param):
    response = generate(url, **body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_what_trl_asks_before_it_trains(url, dev_url):
    assert httpx.get(f"{url}/inference/v1/generate").status_code == 405
    assert "--server-dev-mode" in httpx.get(f"{url}/server_info").json()["error"]["message"]
    config = httpx.get(f"{dev_url}/server_info?config_format=json").json()["vllm_config"]
    assert config["lora_config"] == {"max_lora_rank": 4, "max_loras": 4}
    assert (config["model_config"]["logprobs_mode"], config["weight_transfer_config"]) == ("processed_logprobs", None)
    for route in ("reset_prefix_cache", "reset_encoder_cache"):
        assert httpx.post(f"{dev_url}/{route}").json() == {"success": True}


def test_whole_weights_over_nccl_are_refused_by_name(dev_url):
    responses = [
        httpx.get(f"{dev_url}/get_world_size"),
        httpx.post(f"{dev_url}/init_weight_transfer_engine", json={"init_info": {}}),
        httpx.post(f"{dev_url}/update_weights", json={"update_info": {"names": []}}),
    ]
    assert all(one.status_code == 400 and "NCCL" in one.json()["error"]["message"] for one in responses)


def test_prime_rl_replaces_its_adapter_in_place(dev_url, folder_of, tmp_path):
    for step in range(2):
        config = peft.LoraConfig(r=4, target_modules="all-linear")
        adapted = save_adapter(folder_of("llama"), tmp_path / str(step), config, seed=step)
        body = {"lora_name": "policy", "lora_path": str(tmp_path / str(step))}
        assert httpx.post(f"{dev_url}/load_lora_adapter", json=body).json() == {"status": "ok"}
        assert greedy_ids(dev_url, model="policy") == adapted.generate(adapted.embed(IDS), 6)


def test_prime_rl_updates_from_a_folder_without_a_config(dev_url, folder_of, reference, tmp_path):
    def update(folder):
        httpx.post(f"{dev_url}/pause?mode=keep&clear_cache=false")
        response = httpx.post(f"{dev_url}/update_weights", json={"weight_dir": str(folder)})
        httpx.post(f"{dev_url}/resume")
        return response.json()

    new = retrained(folder_of("llama"))
    new.model.save_pretrained(tmp_path)
    (tmp_path / "config.json").unlink()
    assert update(tmp_path) == {"status": "ok"}
    assert greedy_ids(dev_url) == new.generate(new.embed(IDS), 6) != reference.generate(reference.embed(IDS), 6)

    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    del tensors["model.norm.weight"]
    (tmp_path / "short").mkdir()
    safetensors.torch.save_file(tensors, tmp_path / "short/model.safetensors")
    assert "norm.weight" in update(tmp_path / "short")["error"]["message"]
    assert update(folder_of("llama")) == {"status": "ok"}


def test_a_sleeping_server_is_healthy_and_refuses_work(url, dev_url, reference):
    assert httpx.post(f"{url}/sleep").status_code == 404
    assert httpx.post(f"{dev_url}/sleep?level=1").status_code == 200
    assert httpx.post(f"{dev_url}/wake_up?tags=weights").status_code == 200
    assert httpx.get(f"{dev_url}/is_sleeping").json() == {"is_sleeping": True}
    refused = generate(dev_url, token_ids=IDS)
    assert refused.status_code == 503 and "wake_up" in refused.json()["error"]["message"]
    assert httpx.get(f"{dev_url}/health").status_code == 200
    httpx.post(f"{dev_url}/wake_up")
    assert greedy_ids(dev_url) == reference.generate(reference.embed(IDS), 6)
