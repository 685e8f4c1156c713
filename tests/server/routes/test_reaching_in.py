"""Over HTTP: what reaches into the model, and the routes that change the server."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import jax
import numpy as np
import peft
import pytest

from intarsia.client import decode_rows, json_body, multipart_body
from intarsia.server.settings import Settings
from tests.support import tiny
from tests.support.adapted import save_adapter
from tests.support.plain_loop import PlainLoop
from tests.support.reference import TOLERANCE, Reference
from tests.support.serving import serve_in_thread, wait_for
from tests.support.tiny_encoder import KERNEL, SIGNAL, signal_part
from tests.support.tiny_hooks import THINK, assert_same_records, with_arguments

GREEDY = {"temperature": 0, "max_tokens": 4, "ignore_eos": True, "return_token_ids": True}
OPEN = {"enable_hidden_states_layer": True, "allow_runtime_lora_updating": True, "server_dev_mode": True}
ROW = [0.0] * tiny.HIDDEN


@pytest.fixture(scope="module")
def engine(start):
    template = "{% for part in messages[0].content %}{{ part.text }}{% endfor %}"
    hooks = ["tests.support.tiny_hooks:BEND", "tests.support.tiny_hooks:THINK"]
    return start(enable_lora=True, max_lora_rank=4, encoders=[SIGNAL], hooks=hooks, chat_template=template)


@pytest.fixture(scope="module")
def client(engine):
    with serve_in_thread(engine._service, Settings(["tiny"], **OPEN)) as url, httpx.Client(base_url=url) as client:
        yield client


def tokens_of(client, **fields):
    return client.post("/v1/completions", json=json_body(GREEDY | fields)).json()["choices"][0]["token_ids"]


@pytest.mark.parametrize("route", ["completions", "chat/completions"])
def test_all_of_it_in_one_request(client, reference, route):
    placed = {"type": "prompt_embeds", "data": reference.random_rows(3), "position_ids": np.array([5, 5, 30])}
    parts = [placed, {"type": "latent", "steps": 2}, {"type": "prompt_embeds", "data": reference.random_rows(2, 1)}]
    steering = [{"layer": 1, "rows": 5 * reference.random_rows(30, 2), "positions": np.arange(30) % 7, "scale": 0.5}]
    body = GREEDY | {"steering": steering, "soft_steps": 2, "soft_top_k": 4, "return_attention": 2}
    body |= {"return_hidden_states": "last", "hidden_states_layer": [2, -1]}
    if route == "completions":
        response = client.post("/v1/completions", json=json_body(body | {"prompt_parts": parts}))
    else:
        content, headers = multipart_body(body | {"messages": [{"role": "user", "content": parts}]})
        response = client.post("/v1/chat/completions", content=content, headers=headers)
    assert "x-ignored-fields" not in response.headers
    [choice] = response.json()["choices"]

    loop = PlainLoop(reference, steering).feed(*parts)
    np.testing.assert_allclose(decode_rows(choice["attention"]), loop.attention(2), 0, TOLERANCE)
    loop.soft_steps(2, 4, 1).feed(choice["token_ids"][:-1])
    assert choice["token_ids"] == loop.logprobs()[-4:].argmax(1).tolist()
    np.testing.assert_allclose(decode_rows(choice["hidden_states"]), loop.states()[[2, -1], -1], 0, TOLERANCE)


@pytest.mark.parametrize("route", ["completions", "chat/completions"])
def test_hooks_a_kv_prefix_and_steering_that_reads_the_state(client, engine, reference, route):
    [prefix] = engine.encode_prefix([4, 5, 6, 7, 8])
    rows = {"type": "prompt_embeds", "data": reference.random_rows(3)}
    parts = [prefix, rows, {"type": "latent", "steps": 2, "hook": "think"}]
    steering = [{"layer": -1, "rows": rows["data"][0], "mode": "set", "start": "generated", "norm_match": True}]
    hooks = {"bend": {"scale": np.float32(0.5)}, "think": 0.25}
    body = GREEDY | {"steering": steering, "hooks": hooks}
    if route == "completions":
        response = client.post("/v1/completions", json=json_body(body | {"prompt_parts": parts}))
        [choice] = response.json()["choices"]
        tokens = choice["token_ids"]
    else:
        content, headers = multipart_body(body | {"messages": [{"role": "user", "content": parts}], "stream": True})
        response = client.post("/v1/chat/completions", content=content, headers=headers)
        choices = [json.loads(line[6:])["choices"][0] for line in response.text.splitlines() if "choices" in line]
        tokens = [token for choice in choices for token in choice.get("token_ids") or ()]
        choice = choices[-1]
    assert "x-ignored-fields" not in response.headers

    loop = PlainLoop(reference, steering, 10, with_arguments(hooks)).feed(*parts, tokens[:-1])
    assert tokens == loop.logprobs()[-4:].argmax(1).tolist()
    assert_same_records(jax.tree.map(decode_rows, choice["hooks"]), loop.records(), TOLERANCE)


def test_a_hooks_weights_come_from_the_servers_disk(client, reference, tmp_path):
    [card] = client.get("/v1/models").json()["data"]
    assert card["hooks"] == [{"name": "bend", "at": 1}, {"name": "think", "at": "latent"}]
    for weights in (-THINK.weights, THINK.weights):
        np.save(tmp_path / "think.npy", weights)
        body = {"model_path": str(tmp_path / "think.npy"), "hook": "think"}
        assert client.post("/update_weights_from_disk", json=body).json()["success"]
        tokens = tokens_of(client, prompt=[5], latent_steps=2, hooks=["think"])
        loop = PlainLoop(reference, hooks=[replace(THINK, weights=weights)])
        assert tokens == loop.feed([5], {"type": "latent", "steps": 2}, tokens[:-1]).logits()[-4:].argmax(1).tolist()


@pytest.mark.parametrize(
    "hooks",
    [
        ["tests.support.tiny_hooks:CLAMP"],
        [{"name": "mine", "at": 0, "function": "lambda weights, x, at: x"}],
        {"think": "__import__('os')"},
        {"bend": {"weights": [1]}},
        {"think": [[1], 2]},
        {"think": 10**400},
    ],
)
def test_a_client_can_send_only_a_hooks_name_and_numbers(client, hooks):
    response = client.post("/v1/completions", json={"prompt": [5], "hooks": hooks})
    assert response.status_code == 400
    assert "hooks" in response.json()["error"]["message"] or "infinity" in response.text


def test_a_later_turn_names_the_rows_of_earlier_ones(client, reference):
    rows, signal = reference.random_rows(40), np.ones((5, 3), np.float32)
    parts = [{"type": "prompt_embeds", "data": rows, "uuid": "a" * 32}, signal_part(signal) | {"uuid": "a" * 32}]
    expected = reference.generate(reference.rows(rows, signal @ KERNEL), 4)
    assert tokens_of(client, prompt_parts=parts) == expected
    assert tokens_of(client, prompt_parts=[part | {"data": None} for part in parts]) == expected


def test_beams(client, reference):
    rows = reference.random_rows(5)
    body = GREEDY | {"prompt_embeds": rows, "position_ids": [1, 1, 2, 9, 4], "use_beam_search": True, "n": 3}
    answer = client.post("/v1/completions", json=json_body(body | {"logprobs": 1})).json()
    loop = PlainLoop(reference).feed({"type": "prompt_embeds", "data": rows, "position_ids": body["position_ids"]})
    for choice, (tokens, logprob) in zip(answer["choices"], loop.beam_search(3, 4), strict=True):
        assert choice["token_ids"] == tokens
        assert sum(choice["logprobs"]["token_logprobs"]) == pytest.approx(logprob, abs=TOLERANCE)
    assert answer["usage"]["completion_tokens"] == 12


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"use_beam_search": True, "stop": "a"}, "stop"),
        ({"use_beam_search": True, "presence_penalty": 1}, "presence_penalty"),
        ({"length_penalty": 2}, "length_penalty"),
        ({"position_ids": [0]}, "position_ids"),
        ({"return_attention": True}, "return_attention"),
        ({"return_attention": 0}, "return_attention"),
        ({"return_hidden_states": "last", "hidden_states_layer": [0, -1]}, "hidden_states_layer"),
        ({"steering": [{"layer": 0, "rows": ROW, "position": [0]}]}, "steering"),
        ({"steering": [{"layer": "0", "rows": ROW}]}, "steering"),
    ],
)
def test_refusals_on_a_server_without_flags(url, fields, param):
    response = httpx.post(f"{url}/v1/completions", json={"prompt": [1]} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_nothing_changes_a_server_without_flags(url):
    routes = [f"/v1/{verb}_{what}" for verb in ("load", "unload") for what in ("lora_adapter", "soft_prompt")]
    for route in [*routes, "/pause", "/resume", "/reset_prefix_cache", "/update_weights_from_disk"]:
        response = httpx.post(url + route, json={})
        assert response.status_code == 404 and "This route needs --" in response.text


def test_vllms_variables_set_the_flags(monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "True")
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "0")
    settings = Settings.take_from({"model": "tiny"})
    assert settings.allow_runtime_lora_updating and not settings.server_dev_mode


def test_adapters_come_and_go(client, folder_of, tmp_path):
    body = {"lora_name": "mine", "lora_path": str(tmp_path)}
    for seed in (0, 1):
        tuned = save_adapter(folder_of("llama"), tmp_path, peft.LoraConfig(r=2), seed)
        assert client.post("/v1/load_lora_adapter", json=body | {"load_inplace": bool(seed)}).status_code == 200
        assert tokens_of(client, model="mine", prompt=[5] * 9) == tuned.generate(tuned.embed([5] * 9), 4)
    assert [card["id"] for card in client.get("/v1/models").json()["data"]] == ["tiny", "mine"]
    for bad in ({}, {"lora_name": "tiny"}, {"lora_name": "other", "lora_path": str(tmp_path / "missing")}):
        assert client.post("/v1/load_lora_adapter", json=body | bad).status_code == 400
    assert [client.post("/v1/unload_lora_adapter", json={"lora_name": "mine"}).status_code for _ in "ab"] == [200, 404]
    assert client.post("/v1/completions", json={"model": "mine", "prompt": [5]}).status_code == 404


def test_soft_prompts_come_and_go(client, reference):
    rows = reference.random_rows(6)
    assert client.post("/v1/load_soft_prompt", json=json_body({"name": "mine", "data": rows})).status_code == 200
    assert tokens_of(client, prompt_parts=[{"type": "soft_prompt", "name": "mine"}]) == reference.generate(rows, 4)
    [card] = client.get("/v1/models").json()["data"]
    assert card["soft_prompts"] == [{"name": "mine", "rows": 6}]
    assert card["encoders"] == [{"name": "signal", "takes": "array"}]
    assert [client.post("/v1/unload_soft_prompt", json={"name": "mine"}).status_code for _ in "ab"] == [200, 404]


def test_what_is_loaded_or_returned_counts_against_the_limit(engine, reference):
    with serve_in_thread(engine._service, Settings(["tiny"], max_waiting_bytes=20_000, **OPEN)) as url:

        def status_of(route, **body):
            return httpx.post(f"{url}/v1/{route}", json=json_body(body)).status_code

        states = {"prompt": [5] * 30, "max_tokens": 1, "return_hidden_states": "all"}
        assert status_of("completions", **states, hidden_states_layer=[0, 1]) == 200
        assert status_of("completions", **states, hidden_states_layer=[0, 1, 2, 3]) == 413
        assert status_of("completions", prompt=[5] * 100, n=20, return_attention=0, max_tokens=1) == 413
        assert status_of("completions", prompt=[5], steering=[{"layer": 0, "rows": ROW, "positions": [0] * 200}]) == 413
        assert status_of("completions", prompt=[5] * 100, n=20, hooks=["bend"], max_tokens=1) == 413
        rows = reference.random_rows(60)
        assert [status_of("load_soft_prompt", name=name, data=rows) for name in "ab"] == [200, 429]
        assert status_of("unload_soft_prompt", name="a") == 200


def test_a_pause_an_update_from_disk_and_a_reset(client, engine, folder_of, tmp_path):
    new = Reference(folder_of("llama"))
    tiny.randomised(new.model).save_pretrained(tmp_path)
    assert client.post("/pause?mode=later").status_code == client.post("/pause?clear_cache=maybe").status_code == 400
    assert client.post("/pause?mode=wait").json() == {"status": "paused"}
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(tokens_of, client, prompt=[5] * 9)
        wait_for(lambda: engine._service.statistics()["waiting"])
        assert client.post("/update_weights_from_disk", json={"model_path": "org/name"}).status_code == 400
        assert client.post("/update_weights_from_disk", json={"model_path": str(tmp_path)}).json()["success"]
        assert client.get("/is_paused").json() == {"is_paused": True} and client.get("/health").status_code == 200
        client.post("/resume")
        assert held.result() == new.generate(new.embed([5] * 9), 4)
    assert engine.draw([5] * 9).cached == 8
    assert client.post("/reset_prefix_cache").status_code == 200 and engine.draw([5] * 9).cached == 0
    engine.update_weights(folder_of("llama"))
