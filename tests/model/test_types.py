"""Every model type of the tables against transformers. `test_families.py` has those with a file of their own."""

import numpy as np
import peft
import pytest
import transformers

from intarsia import LLM, LoRARequest
from intarsia.model.blocks.rope import Rope
from intarsia.model.config.hf_config import parse_config
from intarsia.model.families import FAMILIES
from intarsia.model.families.lacking import LACKING
from intarsia.model.families.rows import dense, early, granite, hybrid, latent, sparse
from tests.support import tiny
from tests.support.adapted import save_adapter
from tests.support.buckets import one_bucket
from tests.support.reference import FEW_BUCKETS, TOLERANCE, Reference, assert_matches, greedy
from tests.support.same_model import assert_same_shapes, meta_model
from tests.support.tiny_types import TYPES, config_of

# Between them, these have each block and option that the families with a file of their own lack.
SAMPLE = [
    *("apertus1p5_text", "axk2", "codegen", "cohere", "dbrx", "deepseek_v2", "ernie4_5_moe", "kolibri1", "laguna"),
    *("longcat_flash", "nanochat", "nemotron", "olmo", "olmo2", "opt", "phimoe"),
]
QUICK = ["deepseek_v3", "gpt_neox"]


def marks_of(name):
    if name in QUICK:
        return []
    return [pytest.mark.slow, *([pytest.mark.sample] if name in SAMPLE else [])]


def spec_of(name, tmp_path, **changes):
    return parse_config(tmp_path, config_of(name, tiny.SHAPE).to_dict() | changes, {})[1]


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks_of(name)) for name in TYPES])
def test_matches_transformers_through_ids_and_rows(start, reference_of, name):
    with start(name) as llm:
        assert_matches(llm, reference_of(name))


def test_every_row_has_a_tiny_config():
    rows = {name for table in (dense, early, granite, hybrid, latent, sparse) for name in table.ROWS}
    assert rows - {name.split()[0] for name in TYPES} == {"granite", "lfm2", "kimi_k2"}
    assert LACKING.keys().isdisjoint(FAMILIES)


# These two keep the hub's one matrix for q, k and v, which transformers splits as it loads.
@pytest.mark.slow
@pytest.mark.sample
@pytest.mark.parametrize("name", sorted(TYPES.keys() - {"param2moe", "sarvam_moe", "mistral4"}))
def test_each_tensor_of_a_live_model_is_used(tmp_path, name):
    """Adapters and updates have these names, which are not always those of the files."""
    assert_same_shapes(spec_of(name, tmp_path), meta_model(config_of(name, tiny.SHAPE)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["deepseek_v3", "longcat_flash", "olmo2", "cohere", "stablelm", "falcon grouped", "codegen", "phi", "afmoe"]
)
def test_on_two_shards(start, reference_of, name):
    with start(name, tensor_parallel_size=2, attention_backend="xla") as llm:
        assert_matches(llm, reference_of(name))


def test_mistral_small_4_has_the_plain_scale_and_dbrx_its_own_theta(tmp_path):
    _, mistral = parse_config(tmp_path, transformers.Mistral4Config().to_dict(), {})
    assert {state.scale for state in mistral.states()} == {128**-0.5}
    dbrx = spec_of("dbrx", tmp_path, attn_config={"kv_n_heads": 2, "rope_theta": 5e5})
    assert {rope.rope_theta for rope in dbrx.layers.find(Rope)} == {5e5}


def test_minimax_spells_its_fp8_another_way(tmp_path):
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    spelled = spec_of("minimax_m2", tmp_path, quantization_config=config | {"fmt": "float8_e4m3fn"})
    assert spelled == spec_of("minimax_m2", tmp_path, quantization_config=config)


def test_kimi_k2_is_deepseek_v3(tmp_path):
    as_kimi = spec_of("deepseek_v3", tmp_path, model_type="kimi_k2", architectures=["DeepseekV3ForCausalLM"])
    assert as_kimi == spec_of("deepseek_v3", tmp_path)


@pytest.mark.slow
def test_a_latent_page_holds_only_the_latents_and_attention_can_be_read(start, reference_of):
    reference = reference_of("deepseek_v3")
    config = reference.model.config
    with start("deepseek_v3", attention_backend="xla") as llm:
        [cache] = llm._service.engine.core.device.resident.backbone.caches.values()
        assert cache.shape[3:] == (config.kv_lora_rank + config.qk_rope_head_dim,)
        rows = reference.random_rows(20)
        [output] = llm.generate({"prompt_embeds": rows}, greedy(1, return_attention=1))
        expected = reference.forward(rows, output_attentions=True).attentions[1][0, :, -1]
        np.testing.assert_allclose(output.outputs[0].attention, expected, 0, TOLERANCE)
        with pytest.raises(ValueError, match="has latent attention"):
            llm.encode_prefix([5, 6])


def test_a_sparse_indexer_caps_the_context_and_says_so(start):
    with pytest.raises(ValueError, match=r"max_model_len \(101\) is above 100: .* needs a sparse indexer"):
        start("deepseek_v32", max_model_len=101)


@pytest.mark.slow
def test_dora_on_the_absorbed_matrix_beside_the_base_model(start, folder_of, reference_of, tmp_path):
    config = peft.LoraConfig(r=2, target_modules=["kv_b_proj", "q_b_proj"], use_dora=True)
    adapted = save_adapter(folder_of("youtu"), tmp_path, config)
    rows = adapted.random_rows(20)
    with start("youtu", enable_lora=True, max_loras=2, max_lora_rank=4, tensor_parallel_size=2) as llm:
        adapters = [LoRARequest("mine", 1, str(tmp_path)), None]
        with_adapter, without = llm.generate([{"prompt_embeds": rows}] * 2, greedy(), lora_request=adapters)
    adapted.assert_same(with_adapter, rows)
    reference_of("youtu").assert_same(without, rows)


@pytest.mark.slow
def test_a_long_rope_is_transformers_past_the_original_context(start, reference_of):
    reference = reference_of("phi3")
    rows = reference.random_rows(100)
    with start("phi3", max_model_len=120) as llm:
        reference.assert_same(llm.generate({"prompt_embeds": rows}, greedy())[0], rows)


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("falcon", {"alibi": True}, "alibi"),
        ("opt", {"word_embed_proj_dim": 24}, "word_embed_proj_dim"),
        ("opt", {"do_layer_norm_before": False}, "do_layer_norm_before"),
        ("gemma", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("apertus", {"hidden_act": "silu"}, "hidden_act"),
        ("deepseek_v2", {"topk_method": "noaux_tc"}, "topk_method"),
        ("longcat_flash", {"router_bias": True}, "router_bias"),
        ("gpt_neox", {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.25}}, "odd width"),
        ("gemma", {"model_type": "bloom"}, "no block for ALiBi"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(tmp_path, name, changes, named):
    with pytest.raises(ValueError, match=named):
        spec_of(name, tmp_path, **changes)


@pytest.mark.slow
@pytest.mark.usefixtures("fully_optimised")
@pytest.mark.parametrize(
    "name", ["EleutherAI/pythia-70m", "EleutherAI/gpt-neo-125m", "microsoft/phi-1_5", "HuggingFaceTB/SmolLM3-3B"]
)
def test_real_weights(name):
    """The two models take turns, since the largest fits in memory only once."""
    text = "The three laws of motion, which Isaac Newton published in 1687, say that"
    ids = transformers.AutoTokenizer.from_pretrained(name).encode(text)
    with one_bucket(), LLM(name, dtype="float32", max_num_seqs=2, **FEW_BUCKETS) as llm:
        [rows] = llm.embed_tokens([text])
        outputs = llm.generate([text, {"prompt_embeds": rows}], greedy())
    assert outputs[0].prompt_token_ids == ids
    reference = Reference(name)
    for output in outputs:
        reference.assert_same(output, reference.embed(ids))
