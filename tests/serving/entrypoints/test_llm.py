"""Tests the forms of prompt, and `LLM` as a whole."""

import subprocess
import sys
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import intarsia
from intarsia import InputError
from tests.support.payloads import torch_file
from tests.support.reference import greedy
from tests.support.tiny import BOS, HIDDEN

ROWS = np.ones((3, HIDDEN), np.float32)


def test_every_form_of_one_prompt_gives_the_same_output(llm, reference):
    ids = llm.get_tokenizer().encode("Signal: strong")
    rows = reference.embed(ids)
    mask = np.arange(len(ids)) % 4 < 2
    prompts = [
        "Signal: strong",
        ids,
        {"prompt": "Signal: strong", "multi_modal_data": {}},
        {"prompt_token_ids": torch.tensor([ids])},
        {"prompt_embeds": rows, "prompt": ""},
        {"prompt_embeds": torch.tensor(rows, requires_grad=True)[None].bfloat16()},
        {"prompt_embeds": jnp.asarray(rows)},
        {"prompt_embeds": rows, "prompt_token_ids": [1] * len(ids)},
        {
            "prompt_embeds": np.where(mask[:, None], np.nan, rows),
            "prompt_token_ids": np.where(mask, ids, -100),
            "prompt_is_token_ids": mask.tolist(),
        },
        {"prompt_parts": ["Sig", rows[4:7], rows[7:8], list(torch.tensor(ids[8:10])), "", [], "trong"]},
        {"prompt_parts": [rows[:1], "Signal: strong"]},
        {"prompt_parts": [{"type": "text", "text": "Signal:"}, np.array(ids[8:])]},
    ]
    outputs = llm.generate(prompts, greedy())
    for output in outputs:
        reference.assert_same(output, rows)
    assert ids[0] == BOS
    assert (outputs[0].prompt, outputs[0].prompt_token_ids) == ("Signal: strong", ids)
    assert (outputs[4].prompt, outputs[4].prompt_token_ids) == (None, [0] * len(ids))
    assert outputs[0].outputs[0].text == llm.get_tokenizer().decode(
        outputs[0].outputs[0].token_ids, skip_special_tokens=True
    )


def test_results_are_in_input_order_and_the_bar_counts_them(llm, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    outputs = llm.generate(([index] for index in range(6)), [greedy(20 - 3 * index) for index in range(6)])
    assert [(o.prompt_token_ids, len(o.outputs[0].token_ids)) for o in outputs] == [([i], 20 - 3 * i) for i in range(6)]
    assert "6 prompts [" in capsys.readouterr().err
    assert llm.generate([], use_tqdm=False) == []
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("how", "kept"),
    [
        ({"truncate_prompt_tokens": 7}, slice(-7, None)),
        ({"truncate_prompt_tokens": 7, "truncation_side": "right"}, slice(7)),
        ({"truncate_prompt_tokens": -1}, slice(-127, None)),
    ],
)
def test_truncation_cuts_rows_as_it_cuts_tokens(llm, reference, how, kept):
    parts = [[1, 2, 3], reference.random_rows(200), [4, 5]]
    [output] = llm.generate({"prompt_parts": parts}, greedy(1), tokenization_kwargs=how)
    reference.assert_same(output, reference.rows(*parts)[kept], count=1)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ({"prompt_embeds": ROWS[:, :5]}, r"prompt_embeds has the shape \(3, 5\); expected \(T, 48\)"),
        ({"prompt_embeds": ROWS[0, :5]}, r"shape \(5,\)"),
        ({"prompt_embeds": np.stack([ROWS, ROWS])}, r"shape \(2, 3, 48\)"),
        ({"prompt_embeds": ROWS[None, None]}, r"shape \(1, 1, 3, 48\)"),
        ({"prompt_embeds": ROWS[:0]}, "at least one row"),
        ({"prompt_embeds": ROWS.astype(int)}, "element type int64; expected floats"),
        ({"prompt_embeds": ROWS.astype(complex)}, "complex128"),
        ({"prompt_embeds": ROWS.astype(np.float64) * 1e300}, "too large for float32"),
        ({"prompt_parts": ["ab", ROWS * np.inf]}, r"prompt_parts\[1\] has NaN, infinity .* position 3"),
        ({"prompt_parts": [{"type": "smell"}]}, r"prompt_parts\[0\] must have one of these as its type"),
        ({"prompt_parts": "text"}, "must be a list"),
        ({"prompt_parts": []}, "prompt_parts is empty"),
        ({"prompt_parts": ["a"], "prompt": "b"}, "stands alone"),
        ({"prompt_embeds": ROWS, "prompt_token_ids": [1]}, "has 1 entries; expected 3"),
        ({"prompt_embeds": ROWS, "prompt_is_token_ids": [True] * 3}, "needs both"),
        ({"prompt": "a", "multi_modal_data": {"image": 1}}, "multi_modal_data"),
        ({"prompt": "a", "cache_salt": "a/b"}, "cache_salt"),
        ({}, "has no prompt"),
        ([300], "outside the vocabulary"),
        ([1.5], "flat list of token ids"),
        ([1] * 128, "128 positions; expected at most 127"),
        ("a" * 10**7, "10000000 characters; expected text of at most 127 tokens"),
        ({"prompt_embeds": torch.ones(3, HIDDEN, device="meta")}, "meta tensor"),
        ("\ud800", "surrogate"),
        (5.0, "must be text, ids, rows or a dict"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_prompt_is_named_before_any_work_starts(llm, prompt, message):
    before = llm._service.statistics()["prompt_tokens"]
    with pytest.raises(InputError, match=f"^Prompt 1: .*{message}"):
        llm.generate(["fine", prompt])
    assert llm._service.statistics()["prompt_tokens"] == before


def test_a_small_file_that_declares_many_rows_is_refused_before_they_exist(llm):
    payload = torch_file(torch.ones(1, HIDDEN).expand(10**9, HIDDEN))
    tracemalloc.start()
    with pytest.raises(InputError, match="1000000000 positions; expected at most 127"):
        llm.generate({"prompt_embeds": payload})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20


def test_a_truncated_text_keeps_its_bos_as_with_the_tokenizer(llm):
    tokenizer = llm.get_tokenizer()
    for side in ("left", "right"):
        tokenizer.truncation_side = side
        [output] = llm.generate(
            "hello world", tokenization_kwargs={"truncate_prompt_tokens": 4, "truncation_side": side}
        )
        assert output.prompt_token_ids == tokenizer.encode("hello world", truncation=True, max_length=4)


def test_an_eos_id_outside_the_vocabulary_is_left_out(start):
    llm = start(override_generation_config={"eos_token_id": [-1, 5000]})
    assert len(llm.generate("a", greedy(2, min_tokens=2, ignore_eos=False))[0].outputs[0].token_ids) == 2


def test_rows_can_be_switched_off(start):
    with pytest.raises(InputError, match="enable_prompt_embeds"):
        start(enable_prompt_embeds=False).generate({"prompt_parts": [ROWS]})


def test_a_users_tokenizer_calls_do_not_change_ours(llm):
    llm.get_tokenizer()("abcdef", truncation=True, max_length=2)
    assert len(llm.generate("abcdef")[0].prompt_token_ids) == 7


def test_model_config(llm):
    config = llm.model_config
    assert (config.get_hidden_size(), config.max_model_len, config.hf_config.model_type) == (HIDDEN, 128, "llama")


def test_a_failing_engine_raises_and_does_not_hang(start, monkeypatch):
    llm = start()
    monkeypatch.setattr(llm._service.engine.core.device, "sample", None)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="The engine has failed"):
            llm.generate("a")


def test_the_public_names():
    names = """AsleepError AsyncEngineArgs AsyncLLM BeamSearchOutput BeamSearchParams BeamSearchSequence
        ClassificationRequestOutput CompletionOutput EmbeddingRequestOutput EmbedsPrompt Encoder
        EngineStoppedError Hook ImageRows InputError LLM LoRARequest Logprob
        PoolerConfig PoolingParams PoolingRequestOutput RequestOutput
        RequestOutputKind SamplingParams ScoringRequestOutput Session StreamingInput StructuredOutputsParams
        TextPrompt TokensPrompt VideoRows load_differentiable""".split()  # noqa: SIM905
    assert sorted(getattr(intarsia, name).__name__ for name in intarsia.__all__) == names


def test_importing_starts_no_back_end_and_loads_no_server():
    code = """
import sys
from intarsia import SamplingParams
assert not {"jax", "pydantic"} & sys.modules.keys()
from intarsia import *
import jax
jax.config.update("jax_num_cpu_devices", 2)  # raises once a back end has started
assert not {"fastapi", "pyarrow", "torch"} & sys.modules.keys()
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
