import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import dask.dataframe
import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from intarsia import LoRARequest, TableStage
from intarsia.serving.engine.core import EngineCore
from intarsia.serving.entrypoints.tables import stage as stage_module
from tests.conftest import SMALL
from tests.support.payloads import torch_file
from tests.support.plain_loop import PlainLoop
from tests.support.reference import TOLERANCE, greedy
from tests.support.tiny import HIDDEN
from tests.support.tiny_hooks import BEND
from tests.support.tiny_vision import picture


@pytest.fixture
def stage_of(llm, folder_of, monkeypatch):
    """Makes a stage that runs on the shared engine."""
    monkeypatch.setattr(stage_module, "Service", lambda options: llm._service)
    return lambda params=greedy(4), **how: TableStage(folder_of("llama"), params, **how)  # noqa: B008


@pytest.mark.parametrize(
    "column",
    [
        lambda rows: pa.array(rows.tolist()),
        lambda rows: pa.array(rows.tolist(), pa.large_list(pa.list_(pa.float32(), HIDDEN))),
        pa.FixedShapeTensorArray.from_numpy_ndarray,
        lambda rows: pa.array(map(torch_file, rows)),
    ],
)
def test_each_kind_of_tensor_column_through_parquet(stage_of, reference, column, tmp_path):
    rows = np.stack([reference.random_rows(5, seed) for seed in range(4)])
    pq.write_table(pa.table({"prompt_embeds": column(rows)}), tmp_path / "in.parquet", row_group_size=3)
    done = stage_of()(pq.read_table(tmp_path / "in.parquet").slice(1))
    assert done["generated_tokens"].to_pylist() == [reference.generate(one, 4) for one in rows[1:]]


def test_a_bad_row_gets_an_error_and_the_rest_go_on(stage_of, reference, llm):
    good, chat = reference.random_rows(3), [{"role": "user", "content": "Hi"}]
    cases = [
        ({"prompt_token_ids": [5, 6], "sampling_params": {"max_tokens": 2}}, None),
        ({"prompt_embeds": [[1.0] * HIDDEN, [2.0]]}, "lists of different lengths"),
        ({"prompt_embeds": [[None] * HIDDEN]}, "nulls"),
        ({"prompt_embeds": [[1e300] * HIDDEN]}, "finite"),
        ({"prompt_embeds": good.tolist(), "prompt": "and"}, "both prompt and prompt_embeds"),
        ({}, "has no prompt"),
        ({"prompt": "a", "image": b"no picture"}, "image is no picture"),
        ({"prompt": "a", "sampling_params": {"n": 2}}, "cannot set n"),
        ({"prompt": "a" * 200}, "at most 127"),
        ({"messages": chat, "prompt_embeds": good.tolist()}, "no place beside messages"),
        ({"messages": chat}, None),
        ({"prompt_embeds": good.tolist()}, None),
    ]
    names = {name for cells, _ in cases for name in cells}
    table = pa.table({name: [cells.get(name) for cells, _ in cases] for name in names})
    done = stage_of()(table).to_pylist()
    for result, (_, fault) in zip(done, cases, strict=True):
        assert (result["error"] is None) if fault is None else fault in result["error"], result
        assert (result["generated_text"] is None) == bool(fault)
    assert done[0]["generated_tokens"] == reference.generate(reference.embed([5, 6]), 2)
    said = llm.get_tokenizer().apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert done[-2]["generated_tokens"] == reference.generate(reference.embed(said), 4)
    assert done[-1]["generated_tokens"] == reference.generate(good, 4) and done[-1]["num_input_tokens"] == 3


def test_images_as_files_and_as_datasets_stores_them(vision_of, vision_folder_of, monkeypatch):
    (llm, reference), image = vision_of("llava"), picture(20, 30)
    monkeypatch.setattr(stage_module, "Service", lambda options: llm._service)
    image.save(file := io.BytesIO(), "PNG")
    expected = int(reference.logprobs(reference.inputs("<image>Is it?", [image]))[-1].argmax())
    stage = TableStage(vision_folder_of("llava"), greedy(1))
    for cell in (file.getvalue(), {"bytes": file.getvalue(), "path": "a.png"}, np.asarray(image).tolist()):
        done = stage(pa.table({"prompt": ["<image>Is it?"], "image": [cell]}))
        assert done["generated_tokens"].to_pylist() == [[expected]]


def test_samples_and_hidden_states_have_the_types_of_an_empty_table(stage_of, reference):
    stage = stage_of(greedy(1, n=2, temperature=1, return_hidden_states="all"), prompt=lambda row: [8, 1 // row["x"]])
    batch = pa.record_batch({"x": [1, 0]})
    fine, failed = (done := stage(batch)).to_pylist()
    assert done.schema == stage(batch[:0]).schema and "ZeroDivisionError" in failed["error"]
    np.testing.assert_allclose(fine["hidden_states"], [reference.states(reference.embed([8, 1]))] * 2, 0, TOLERANCE)


def test_hooks_records_have_a_column(hooked, folder_of, reference, monkeypatch):
    monkeypatch.setattr(stage_module, "Service", lambda options: hooked._service)
    stage = TableStage(folder_of("llama"), greedy(1, hooks=["bend", "clamp"]))
    records = dict(stage(pa.table({"prompt_token_ids": [[8, 1]]})).to_pylist()[0]["hooks"])
    expected = PlainLoop(reference, hooks=[BEND]).feed([8, 1]).records()["bend"]["features"]
    np.testing.assert_allclose(records.pop("bend.features"), expected, 0, TOLERANCE)
    assert records == {"bend.id": [[8], [1]], "bend.position": [[0], [1]]}


def test_several_layers_and_attention_have_columns_too(stage_of, reference):
    stage = stage_of(greedy(1, return_hidden_states="all", hidden_states_layer=[0, 2], return_attention=0))
    [cells] = stage(pa.table({"prompt_token_ids": [[8, 1]]})).to_pylist()
    expected = [reference.states(reference.embed([8, 1]), layer) for layer in (0, 2)]
    np.testing.assert_allclose(cells["hidden_states"], expected, 0, TOLERANCE)
    np.testing.assert_allclose(np.sum(cells["attention"], 1), np.ones(4), 0, 1e-6)


def test_a_data_frame_keeps_its_other_columns_as_they_are(stage_of, reference):
    rows = reference.random_rows(3)
    frame = pandas.DataFrame({"id": pandas.array([2**53 + 1, None]), "note": [1, "a"]}, index=[7, 7])
    frame["prompt_embeds"], frame["prompt_token_ids"] = [rows, None], [np.nan, [5]]
    done = stage_of()(frame)
    pandas.testing.assert_frame_equal(done[["id", "note"]], frame[["id", "note"]])
    assert list(done["generated_tokens"]) == [reference.generate(fed, 4) for fed in (rows, reference.embed([5]))]


@pytest.mark.parametrize("convert", [lambda table: table, pa.Table.to_pandas])
def test_each_rows_own_parameters_survive_arrows_padding(stage_of, convert):
    cells = [{"logit_bias": {"7": 100}, "max_tokens": 2}, {"logit_bias": {"9": 100}}]
    done = stage_of()(convert(pa.table({"prompt": ["a", "b"], "sampling_params": cells})))
    assert pa.array(done["generated_tokens"]).to_pylist() == [[7, 7], [9] * 4]


def test_a_file_that_is_no_picture_reaches_the_prompt_function(stage_of):
    stage = stage_of(prompt=lambda row: list(row["audio"]["bytes"]))
    [done] = stage(pa.table({"audio": [{"bytes": b"RIFF", "path": None}]})).to_pylist()
    assert done["num_input_tokens"] == 4


@pytest.mark.parametrize("column", ["error", "finish_reason", "attention"])
def test_a_tables_own_column_is_never_replaced(stage_of, column):
    params = greedy(1, return_attention=0)
    table = pa.table({"prompt": ["a"], column: ["mine"]})
    with pytest.raises(ValueError, match=f"its own columns .*{column}"):
        stage_of(params)(table)
    assert stage_of(params, keep=["prompt"])(table)["error"].to_pylist() == [None]


def test_the_columns_of_an_earlier_run_are_replaced(stage_of, reference):
    stage = stage_of(greedy(2, return_attention=0))
    failed = stage(pa.table({"prompt_token_ids": [[10**6]]}))
    [done] = stage(failed.set_column(0, "prompt_token_ids", [[[5]]])).to_pylist()
    assert failed["error"][0].is_valid and list(done) == failed.column_names
    assert (done["error"], done["generated_tokens"]) == (None, reference.generate(reference.embed([5]), 2))
    with pytest.raises(ValueError, match="its own columns .*attention"):
        stage(stage_of()(pa.table({"prompt": ["a"], "attention": ["mine"]})))


@pytest.mark.parametrize("prompt", [None, lambda row: row["messages"], lambda row: row["messages"][0]["content"]])
def test_records_share_a_prefix_only_under_one_salt(stage_of, llm, prompt):
    def hits(salt):
        before = llm._service.statistics()["cached_tokens"]
        table = pa.table({"messages": [[{"role": "user", "content": "a secret of some length"}]], "cache_salt": [salt]})
        assert stage_of(greedy(1), prompt=prompt)(table)["error"].to_pylist() == [None]
        return llm._service.statistics()["cached_tokens"] - before

    assert [hits(salt) > 0 for salt in ("a", "b", None, "a")] == [False, False, False, True]


def test_faults_of_the_whole_stage_raise(stage_of):
    with pytest.raises(ValueError, match="none of the columns prompt"):
        stage_of()(pa.table({"text": ["a"]}))
    with pytest.raises(ValueError, match=r"keep names \['id'\]"):
        stage_of(keep=["id"])(pa.table({"prompt": ["a"]}))
    adapted = stage_of(lora_request=LoRARequest("none"))
    for _ in range(2):
        with pytest.raises(ValueError, match="needs enable_lora"):
            adapted(pa.table({"prompt": ["a"]}))
    with pytest.raises(ValueError, match="max_model_len meant"):
        stage_of(max_model_length=3)


def test_batches_on_several_threads_share_steps(stage_of, monkeypatch):
    stage, all_there, step, running = stage_of(), threading.Event(), EngineCore.step, []

    def held_step(engine):
        if engine.manager.policy.queued == 4:
            all_there.set()
        if all_there.is_set():
            step(engine)
            running.append(len(engine.manager.running))

    monkeypatch.setattr(EngineCore, "step", held_step)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(stage, [pa.table({"prompt": ["a", "b"]}), pa.table({"prompt": ["c", "d"]})]))
    assert max(running) == 4


def test_dask_partitions_share_one_engine(folder_of, reference, tmp_path, monkeypatch):
    started, service = [], stage_module.Service
    monkeypatch.setattr(stage_module, "Service", lambda options: started.append(options) or service(options))
    rows = [reference.random_rows(2 + seed, seed) for seed in range(6)]
    pq.write_table(pa.table({"prompt_embeds": [one.tolist() for one in rows]}), tmp_path / "in.parquet")
    stage = TableStage(folder_of("llama"), greedy(3), keep=[], **SMALL)
    with dask.config.set({"dataframe.convert-string": False}):
        frame = dask.dataframe.read_parquet(tmp_path / "in.parquet").repartition(npartitions=3)
        meta = stage(frame.head(0))
        assert not started
        done = frame.map_partitions(lambda part: pickle.loads(pickle.dumps(stage))(part), meta=meta).compute()
    assert list(map(list, done["generated_tokens"])) == [reference.generate(one, 3) for one in rows]
    assert [options.seed for options in started] == [None]
