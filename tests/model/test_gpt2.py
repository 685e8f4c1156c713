"""GPT-2 stores q, k and v as one transposed matrix, which adapters and `convert` must follow."""

import peft
import pytest

from intarsia import LoRARequest
from intarsia.cli import main
from tests.support.adapted import save_adapter
from tests.support.reference import assert_complete, greedy


def test_an_adapter_beside_the_base_model_on_two_devices(start, folder_of, reference_of, tmp_path):
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=["c_attn", "c_proj", "c_fc"], fan_in_fan_out=True)
    adapted = save_adapter(folder_of("gpt2"), tmp_path, config)
    llm = start("gpt2", enable_lora=True, max_lora_rank=4, tensor_parallel_size=2)
    parts = [[4, 5, 6], adapted.random_rows(11)]
    loras = [LoRARequest("adapter", 1, str(tmp_path)), None]
    outputs = llm.generate([{"prompt_parts": parts}] * 2, greedy(), lora_request=loras)
    for reference, output in zip([adapted, reference_of("gpt2")], outputs, strict=True):
        reference.assert_same(output, reference.rows(*parts))


def test_converted_to_int8_it_serves_as_int8_from_the_original_does(start, folder_of, tmp_path):
    main(["convert", str(folder_of("gpt2")), str(tmp_path / "int8"), "--quantization=int8"])
    [stored] = start(tmp_path / "int8").generate("Hello", greedy())[0].outputs
    [original] = start("gpt2", quantization="int8").generate("Hello", greedy())[0].outputs
    assert_complete(stored, 8)
    assert stored.token_ids == original.token_ids
    assert stored.cumulative_logprob == pytest.approx(original.cumulative_logprob, abs=1e-4)
