"""Ray Data and Ray Serve, on a real local Ray."""

import contextlib
import json
import os
import re
import signal
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import openai
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from intarsia import TableStage
from intarsia.client import encode_rows
from tests.conftest import SMALL
from tests.support.docs import run_snippet
from tests.support.reference import greedy
from tests.support.serving import wait_for
from tests.support.tiny import HIDDEN

pytestmark = pytest.mark.isolated


@pytest.fixture(scope="module")
def workers_folder():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own is too long for a socket's path
        yield Path(folder)


@pytest.fixture(scope="module")
def ray(workers_folder):
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # the latter: loopback
    import ray

    none = {"num_gpus": 0, "resources": {"TPU": 0}}  # or Ray would look for them
    with contextlib.chdir(workers_folder):
        ray.init(num_cpus=4, include_dashboard=False, object_store_memory=2**28, _temp_dir=os.getcwd(), **none)
    yield ray
    ray.shutdown()


def test_every_row_comes_out_once_though_an_actor_is_killed(ray, folder_of, reference, tmp_path):
    from intarsia.ray import generate

    rows = [reference.random_rows(2 + index % 5, index) for index in range(160)]
    cells = [one[:, 1:].tolist() if index % 50 == 9 else one.tolist() for index, one in enumerate(rows)]
    pq.write_table(pa.table({"id": range(160), "signal": cells}), tmp_path / "in.parquet")
    (visits := tmp_path / "visits").mkdir()
    deadline = time.time() + 200

    def prompt(row):
        with (visits / str(os.getpid())).open("a") as file:
            print(row["id"], file=file)
        while len(list(visits.iterdir())) < 2 and time.time() < deadline:  # or the first actor to start would do it all
            time.sleep(0.05)
        if row["id"] == 100 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return {"prompt_parts": [[5], row["signal"]]}

    stage = TableStage(folder_of("llama"), greedy(3), prompt=prompt, keep=["id"], **SMALL)
    dataset = ray.data.read_parquet(tmp_path / "in.parquet")
    generate(dataset, stage, actors=2, batch_size=8, num_cpus=1).write_parquet(tmp_path / "out")

    visited = Counter(line for file in visits.iterdir() for line in file.read_text().split())
    assert visited["100"] == 2 and len(list(visits.iterdir())) >= 2
    results = pq.read_table(tmp_path / "out").sort_by("id").to_pylist()
    assert [result["id"] for result in results] == list(range(160))
    for result, own in zip(results, rows, strict=True):
        if result["id"] % 50 == 9:
            assert f"expected (T, {HIDDEN})" in result["error"] and result["generated_tokens"] is None
        else:
            assert result["generated_tokens"] == reference.generate(reference.rows([5], own), 3)


def test_the_manuals_snippet(ray, workers_folder, monkeypatch):
    run_snippet("docs/batch.md", 0, workers_folder, monkeypatch)
    results = pq.read_table(workers_folder / "diagnoses").sort_by("id")
    assert results["id"].to_pylist() == list(range(5)) and all(results["generated_text"].to_pylist())


def test_rays_own_tensor_columns(ray, folder_of, reference):
    stage = TableStage(folder_of("llama"), greedy(3), **SMALL)
    for lengths in ([3, 3], [2, 5]):
        rows = [reference.random_rows(length, seed) for seed, length in enumerate(lengths)]
        dataset = ray.data.from_items([{"prompt_embeds": one} for one in rows], override_num_blocks=1)
        [table] = dataset.iter_batches(batch_format="pyarrow")
        assert stage(table)["generated_tokens"].to_pylist() == [reference.generate(one, 3) for one in rows]


def test_two_replicas_serve_and_stream(ray, folder_of, reference):
    from ray import serve

    from intarsia.ray import build_app

    # As `serve run` passes them: all text.
    given = SMALL | {"model": folder_of("llama"), "served-model-name": "tiny", "api_key": "key", "num_replicas": 2}
    serve.start(http_options={"host": "127.0.0.1", "port": 8000})
    try:
        serve.run(build_app({name: str(value) for name, value in given.items()}), route_prefix="/llm")
        url, key = "http://127.0.0.1:8000/llm", {"Authorization": "Bearer key"}
        http = httpx.Client(timeout=60, limits=httpx.Limits(max_keepalive_connections=0))
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0)

        def streamed(seed):
            rows = reference.random_rows(9, seed)
            extra = {"prompt_embeds": encode_rows(rows), "return_token_ids": True, "ignore_eos": True}
            chunks = client.completions.create(
                model="tiny", prompt=None, max_tokens=12, temperature=0, stream=True, extra_body=extra
            )
            return rows, [token for chunk in chunks for token in chunk.choices[0].token_ids]

        with ThreadPoolExecutor(8) as pool:
            for rows, tokens in pool.map(streamed, range(24)):
                assert tokens == reference.generate(rows, 12)

        def counts(name):
            """Each scrape reaches one replica."""
            lines = [line for _ in range(30) for line in http.get(f"{url}/metrics", headers=key).text.splitlines()]
            created = [line for line in lines if line.startswith("vllm:e2e_request_latency_seconds_created")]
            values = [float(line.split()[-1]) for line in lines if line.startswith(name + "{")]
            return list(dict(zip(created, values, strict=True)).values())

        generated = counts("vllm:generation_tokens_total")
        assert len(generated) == 2 and min(generated) > 0 and sum(generated) == 24 * 12

        # Events come while the request still runs, and hanging up ends it.
        body = {"prompt": [5], "n": 4000, "max_tokens": 100, "ignore_eos": True, "stream": True}
        with http.stream("POST", f"{url}/v1/completions", json=body, headers=key) as response:
            assert json.loads(next(response.iter_lines())[6:])["choices"][0]["index"] < 4
        wait_for(lambda: counts("vllm:num_requests_waiting") == [0, 0])
        assert sum(counts("vllm:generation_tokens_total")) < 4000 * 100

        assert [http.get(f"{url}/{route}").status_code for route in ("health", "v1/models")] == [200, 401]
        refused = http.post(f"{url}/v1/completions", json={"prompt_embeds": encode_rows(np.ones((2, 3)))}, headers=key)
        assert refused.status_code == 400 and refused.json()["error"]["param"] == "prompt_embeds"
    finally:
        serve.shutdown()


def test_a_router_sends_a_uuid_and_a_change_to_the_right_replicas(ray, folder_of, reference):
    from ray import serve

    from intarsia.ray import build_app

    given = SMALL | {"model": folder_of("llama"), "data_parallel_size": 2, "server_dev_mode": True}
    serve.start(http_options={"host": "127.0.0.1", "port": 8000})
    try:
        serve.run(build_app({name: str(value) for name, value in given.items()}), route_prefix="/llm")
        http = httpx.Client(base_url="http://127.0.0.1:8000/llm", timeout=60)

        def complete(**part):
            body = {"prompt_parts": [{"type": "prompt_embeds"} | part], "temperature": 0, "max_tokens": 4}
            return http.post("/v1/completions", json=body | {"ignore_eos": True, "return_token_ids": True})

        rows = {str(seed) * 32: reference.random_rows(9, seed) for seed in range(4)}
        sent = [complete(uuid=uuid, data=encode_rows(one)) for uuid, one in rows.items()]
        assert {one.headers["x-data-parallel-rank"] for one in sent} == {"0", "1"}
        for uuid in (digit * 32 for digit in "0213"):
            assert complete(uuid=uuid).json()["choices"][0]["token_ids"] == reference.generate(rows[uuid], 4)

        body = {"prompt": [5], "n": 4000, "max_tokens": 100, "ignore_eos": True, "stream": True}
        with http.stream("POST", "/v1/completions", json=body) as response:
            assert next(response.iter_lines()).startswith("data: ")
        idle = re.compile(r"^vllm:num_requests_waiting\{.*\} 0\.0$", re.MULTILINE)
        wait_for(lambda: len(idle.findall(http.get("/metrics").text)) == 2, 20)

        assert http.post("/sleep").status_code == 200
        assert [complete(uuid=digit * 32).status_code for digit in "01"] == [503, 503]
    finally:
        serve.shutdown()
