"""The engine against a plain NumPy Llama, so that it is also checked where there is no torch."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from intarsia import SamplingParams
from intarsia.compile_cache import events
from tests.support.backends import skip_if_this_jax_lacks

HIDDEN, HEADS, DIM, INNER, VOCAB = 32, 2, 16, 48, 100
_LAYER = {
    **{f"self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qkvo"},
    **{f"mlp.{name}_proj": (INNER, HIDDEN) for name in ("gate", "up")},
    "mlp.down_proj": (HIDDEN, INNER),
    **{f"{name}_layernorm": (HIDDEN,) for name in ("input", "post_attention")},
}
_SHAPES = {f"layers.0.{name}": shape for name, shape in _LAYER.items()} | {
    "embed_tokens": (VOCAB, HIDDEN),
    "norm": (HIDDEN,),
}
_random = np.random.default_rng(0)
WEIGHTS = {name: _random.normal(len(shape) == 1, 0.3, shape).astype(np.float32) for name, shape in _SHAPES.items()}


def next_logprobs(x):
    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * WEIGHTS[name]

    def project(x, name):
        return x @ WEIGHTS[f"layers.0.{name}_proj"].T

    def rotated(x):
        turned = (x[..., : DIM // 2] + 1j * x[..., DIM // 2 :]) * np.exp(1j * angles[:, None])
        return np.concatenate([turned.real, turned.imag], -1)

    angles = np.outer(np.arange(len(x)), 1e4 ** (-np.arange(0, DIM, 2) / DIM))
    q, k, v = (project(norm(x, "layers.0.input_layernorm"), f"self_attn.{n}").reshape(-1, HEADS, DIM) for n in "qkv")
    weights = np.exp(np.einsum("hd,khd->hk", rotated(q)[-1], rotated(k)) / DIM**0.5)
    x = x[-1] + project(np.einsum("hk,khd->hd", weights / weights.sum(1, keepdims=True), v).ravel(), "self_attn.o")
    gate, up = (project(norm(x, "layers.0.post_attention_layernorm"), f"mlp.{name}") for name in ("gate", "up"))
    logits = WEIGHTS["embed_tokens"] @ norm(x + project(gate / (1 + np.exp(-gate)) * up, "mlp.down"), "norm")
    return logits - np.log(np.exp(logits).sum())


def save_model(folder):
    sizes = {"hidden_size": HIDDEN, "num_attention_heads": HEADS, "intermediate_size": INNER, "vocab_size": VOCAB}
    config = {"model_type": "llama", "num_hidden_layers": 1, "tie_word_embeddings": True} | sizes
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file({f"model.{n}.weight": w for n, w in WEIGHTS.items()}, folder / "model.safetensors")


def assert_plain_result(llm, count):
    rows = np.random.default_rng(1).normal(0, 0.3, (10, HIDDEN))
    params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=0)
    [choice] = llm.generate({"prompt_embeds": rows}, params)[0].outputs
    assert len(choice.token_ids) == count
    for token, found in zip(choice.token_ids, choice.logprobs, strict=True):
        expected = next_logprobs(rows)
        assert (token, found[token].logprob) == (expected.argmax(), pytest.approx(expected.max(), abs=5e-3))
        rows = np.concatenate([rows, WEIGHTS["embed_tokens"][[token]]])


@pytest.mark.parametrize("shards", [1, 2])
def test_rows_give_the_plain_result_also_from_the_disk_cache(start, tmp_path, shards):
    save_model(tmp_path)
    options = {"skip_tokenizer_init": True, "tensor_parallel_size": shards, "max_num_batched_tokens": 4}
    options["all_buckets"] = True  # no other test runs an engine on the newest jax
    start(tmp_path, **options)
    before = events.compilations()
    assert_plain_result(start(tmp_path, **options), count=5)
    assert events.compilations() == before


def test_the_engine_on_mosaic_interpreted(start, tmp_path):
    skip_if_this_jax_lacks("pallas-mosaic")
    save_model(tmp_path)
    sizes = {"block_size": 16, "max_model_len": 32, "max_num_seqs": 1}
    assert_plain_result(start(tmp_path, skip_tokenizer_init=True, attention_backend="pallas-mosaic", **sizes), count=2)


def test_a_stored_checkpoint_of_format_1_still_opens(start):
    """Never write this fixture again: it stands for what users have stored."""
    llm = start(Path(__file__).parents[1] / "fixtures/format-1", skip_tokenizer_init=True, max_num_batched_tokens=4)
    [choice] = llm.generate([5, 6, 7], SamplingParams(temperature=0, max_tokens=1, logprobs=5))[0].outputs
    expected = next_logprobs(WEIGHTS["embed_tokens"][[5, 6, 7]])
    assert {token: entry.logprob for token, entry in choice.logprobs[0].items()} == pytest.approx(
        {token: expected[token] for token in np.argsort(-expected)[:5].tolist()}, abs=5e-3
    )
