"""Two engines behind a router, in this process and in their own."""

import base64
import json
import os
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from intarsia.client import encode_rows
from intarsia.commands.replicas import devices
from intarsia.server.app import create_app
from intarsia.server.launcher import ReplicaServer, TimedServer
from intarsia.server.replicas.affinity import Balancer, Keys
from intarsia.server.replicas.replica import call_app
from intarsia.server.replicas.router import FOR_ALL, RANK_HEADER, create_router
from intarsia.server.settings import Settings
from tests.conftest import SMALL
from tests.support.serving import running, server_process, wait_for

GREEDY = {"temperature": 0, "max_tokens": 4, "ignore_eos": True, "return_token_ids": True}
SETTINGS = Settings(["tiny"], api_key=["one", "two"], server_dev_mode=True, allow_runtime_lora_updating=True)


@pytest.fixture(scope="module")
def engines(start):
    return [start(), start()]


def routed(engines, settings):
    replicas = [partial(call_app, create_app(llm._service, settings)) for llm in engines]
    return running(TimedServer(create_router(replicas, settings), 30, log_config=None, log_level="warning"))


@pytest.fixture(scope="module")
def http(engines):
    with (
        routed(engines, SETTINGS) as url,
        httpx.Client(base_url=url, headers={"Authorization": "Bearer one"}) as client,
    ):
        yield client


def chat(http, *contents, **fields):
    messages = [{"role": ("user", "assistant")[turn % 2], "content": one} for turn, one in enumerate(contents)]
    return http.post("/v1/chat/completions", json={"messages": messages} | GREEDY | fields)


def rank_of(response):
    assert response.status_code == 200, response.text
    return int(response.headers[RANK_HEADER])


def by_engine(http, name):
    families = text_string_to_metric_families(http.get("/metrics").text)
    return {one.labels["engine"]: one.value for family in families for one in family.samples if one.name == name}


def test_new_conversations_spread_and_each_returns_to_its_replica(http):
    homes = [rank_of(chat(http, opening)) for opening in "abcd"]
    assert sorted(homes) == [0, 0, 1, 1]
    assert [rank_of(chat(http, opening, "x", "y")) for opening in "dbca"] == [homes[index] for index in (3, 1, 2, 0)]
    assert len({rank_of(chat(http, opening, prompt_cache_key="same")) for opening in "efg"}) == 1


@pytest.mark.parametrize("as_form", [False, True])
def test_a_uuid_finds_its_rows_again(http, reference, as_form):
    def complete(part, **files):
        body = {"prompt_parts": [{"type": "prompt_embeds"} | part]} | GREEDY
        if files:
            return http.post("/v1/completions", files={"request": json.dumps(body)} | files)
        return http.post("/v1/completions", json=body)

    rows = {f"{as_form}-{seed}": reference.random_rows(30, seed) for seed in range(4)}
    ranks = set()
    for uuid, one in rows.items():
        if as_form:
            ranks.add(
                rank_of(complete({"uuid": uuid, "data": "attachment:rows"}, rows=base64.b64decode(encode_rows(one))))
            )
        else:
            ranks.add(rank_of(complete({"uuid": uuid, "data": encode_rows(one)})))
    assert ranks == {0, 1}
    for uuid in (*list(rows)[::2], *rows):
        assert complete({"uuid": uuid}).json()["choices"][0]["token_ids"] == reference.generate(rows[uuid], 4)


def test_a_stored_response_is_found_on_either_replica(http):
    for rank in "01":
        first = http.post("/v1/responses", json={"input": "a", "max_output_tokens": 2}, headers={RANK_HEADER: rank})
        stored = first.json()["id"]
        for _ in range(2):
            body = {"input": "b", "max_output_tokens": 2, "previous_response_id": stored}
            assert rank_of(http.post("/v1/responses", json=body)) == int(rank)
        assert http.get(f"/v1/responses/{stored}", headers={"Authorization": "Bearer two"}).status_code == 404
        assert [http.delete(f"/v1/responses/{stored}").status_code for _ in range(2)] == [200, 404]


def test_a_change_reaches_all_and_a_partial_one_is_reported(http, engines, reference):
    body = {"name": "lead", "data": encode_rows(reference.random_rows(3))}
    assert http.post("/v1/load_soft_prompt", json=body).status_code == 200
    assert all("lead" in llm._service.soft_prompts.by_name for llm in engines)
    engines[1].unload_soft_prompt("lead")
    partial_change = http.post("/v1/unload_soft_prompt", json={"name": "lead"})
    assert partial_change.status_code == 503 and "replicas [1]" in partial_change.text
    assert http.post("/v1/unload_soft_prompt", json={"name": "lead"}).status_code == 404


def test_every_route_that_needs_a_flag_to_change_the_server_goes_to_all(engines):
    routes = create_app(engines[0]._service, SETTINGS).routes
    flags = re.compile("needs --(server-dev-mode|allow-runtime-lora-updating)")
    changing = {one.path for one in routes if "POST" in one.methods and flags.search(getattr(one, "description", ""))}
    assert len(changing) > 10 and changing <= FOR_ALL


def test_hanging_up_ends_the_request_and_the_metrics_have_both_engines(http):
    body = {"prompt": [5], "n": 2000, "max_tokens": 100, "ignore_eos": True, "stream": True}
    with http.stream("POST", "/v1/completions", json=body) as response:
        assert next(response.iter_lines()).startswith("data: ")
        assert by_engine(http, "vllm:num_requests_waiting")[response.headers[RANK_HEADER]] > 0
    wait_for(lambda: by_engine(http, "vllm:num_requests_waiting") == {"0": 0, "1": 0}, 10)
    assert sum(by_engine(http, "vllm:generation_tokens_total").values()) < 2000 * 100


def test_errors_and_guards_are_those_of_one_server(http):
    assert httpx.post(f"{http.base_url}/v1/completions", json={}).status_code == 401
    assert httpx.get(f"{http.base_url}/health").status_code == 200
    assert http.post("/v1/completions", json={}, headers={"Origin": "https://page.example"}).status_code == 403
    assert "not valid JSON" in http.post("/v1/completions", content=b"{").json()["error"]["message"]
    assert http.post("/v1/completions", json={}, headers={RANK_HEADER: "2"}).json()["error"]["param"] == RANK_HEADER
    for headers in ({RANK_HEADER: "2"}, {"Origin": "https://page.example"}):
        assert http.post("/v1/messages", json={}, headers=headers).json()["type"] == "error"
    answer = http.post("/v1/completions", json={"prompt": "a"})
    assert answer.json()["id"] == f"cmpl-{answer.headers['x-request-id']}"


def test_a_full_server_answers_probes_and_can_be_resumed(engines):
    settings = Settings(["tiny"], server_dev_mode=True, max_waiting_requests=2)
    with (
        routed(engines, settings) as url,
        httpx.Client(base_url=url, timeout=60) as http,
        ThreadPoolExecutor(4) as pool,
    ):
        http.post("/pause").raise_for_status()
        held = [pool.submit(http.post, "/v1/completions", json={"prompt": [5]} | GREEDY) for _ in range(4)]
        wait_for(lambda: http.get("/load").json() == {"server_load": 4})
        statuses = [http.post("/v1/completions", json={"prompt": [5]}), http.get("/health"), http.get("/v1/models")]
        assert [one.status_code for one in (*statuses, http.post("/resume"))] == [429, 200, 200, 200]
        assert sorted(rank_of(one.result()) for one in held) == [0, 0, 1, 1]


def test_a_replica_ends_with_its_engine(start):
    service = start()._service
    with running(ReplicaServer(service, SETTINGS, log_config=None, log_level="warning")) as url:
        assert httpx.get(f"{url}/health").status_code == 200
        service.engine.fail("The device is lost.")

        def is_closed():
            try:
                httpx.get(f"{url}/health")
            except httpx.TransportError:
                return True

        wait_for(is_closed)


def test_a_busy_replica_loses_a_conversation_but_not_a_uuid():
    balancer = Balancer(2)
    conversation = Keys.of({"messages": [{"role": "user", "content": "a"}]})
    uuid = Keys.of({"prompt_parts": [{"type": "prompt_embeds", "uuid": "u"}]})
    for keys in (conversation, uuid):
        balancer.remember("tenant", keys, 0, is_served=True)
    balancer.requests = [7, 0]
    assert [balancer.choose("tenant", conversation), balancer.choose("other", uuid)] == [0, 1]
    balancer.requests = [50, 0]
    assert [balancer.choose("tenant", conversation), balancer.choose("tenant", uuid)] == [1, 0]


def test_each_replica_gets_its_own_accelerators(monkeypatch):
    monkeypatch.setattr(devices, "wanted_accelerator", lambda: "gpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4, 5,GPU-a,7")
    assert [one.environment for one in devices.share_out(2, 2)] == [
        {"CUDA_VISIBLE_DEVICES": "4,5"},
        {"CUDA_VISIBLE_DEVICES": "GPU-a,7"},
    ]
    with pytest.raises(ValueError, match="needs 6 GPUs, and this host shows 4"):
        devices.share_out(3, 2)


@pytest.mark.slow
@pytest.mark.parametrize("ended", ["the router, gently", "the router, killed", "a replica"])
def test_the_command_serves_and_leaves_no_process_behind(folder_of, reference, tmp_path, ended):
    flags = [f"--{name}={value}" for name, value in SMALL.items() if name != "use_tqdm_on_load"]
    command = [sys.executable, "-m", "intarsia", "serve", folder_of("llama"), "-dp", "2", "--seed=1", *flags]
    with server_process(command, log := tmp_path / "log") as (url, process), ThreadPoolExecutor() as pool:
        replicas = psutil.Process(process.pid).children()
        post = partial(httpx.post, f"{url}/v1/completions", timeout=60)
        rows = reference.random_rows(9)
        answers = [post(json={"prompt_embeds": encode_rows(rows)} | GREEDY) for _ in range(2)]
        assert sorted(map(rank_of, answers)) == [0, 1] and len(replicas) == 2
        assert all(one.json()["choices"][0]["token_ids"] == reference.generate(rows, 4) for one in answers)
        assert len({post(json={"prompt": [5], "temperature": 2}).json()["choices"][0]["text"] for _ in range(2)}) == 2

        long = pool.submit(post, json={"prompt": [5], "n": 100, "max_tokens": 100, "ignore_eos": True})
        with httpx.Client(base_url=url) as http:
            wait_for(lambda: any(by_engine(http, "vllm:num_requests_running").values()))
        if ended == "a replica":
            for replica in replicas:
                replica.kill()
            assert (long.result().status_code, process.wait(60)) == (503, 1) and "has ended" in log.read_text()
        elif ended == "the router, killed":
            os.kill(process.pid, signal.SIGKILL)
        else:
            process.terminate()
            assert (len(long.result().json()["choices"]), process.wait(60)) == (100, 0)
        wait_for(lambda: not any(one.is_running() and one.status() != "zombie" for one in replicas))
    assert "Traceback" not in log.read_text()
