"""Each drafter's own logits, since one with a wrong data flow would still leave the output right."""

import json

import numpy as np
import pytest
import torch

from intarsia.compile_cache import events
from tests.support import tiny_drafters as drafters
from tests.support.reference import TOLERANCE, greedy

ALLOWED = [4, 5, 6, 7]  # With so few, a random drafter is often right.
COUNT = 3
ALWAYS = {"num_speculative_tokens_per_batch_size": [[1, 64, COUNT]]}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def record_logits(llm, monkeypatch):
    """Returns a list that gets the first entry's logits for each draft token."""
    device = llm._service.engine.core.device
    call = device.call
    recorded = []

    def recording(one):
        result = call(one)
        if one.program == "draft":
            recorded.extend(np.asarray(result)[0])
        return result

    monkeypatch.setattr(device, "call", recording)
    return recorded


def accepted_counts(drafter, rows, ids, tokens, recorded, rounds):
    """Checks the first rounds' logits, and returns how many tokens of each round's draft were right."""
    counts = []
    known = 1
    for logits in np.reshape(recorded[: rounds * COUNT], (rounds, COUNT, -1)):
        drafts = [ALLOWED[index] for index in logits[:, ALLOWED].argmax(1)]
        with torch.no_grad():
            so_far = drafter.target.rows(rows, tokens[:known])
            expected = drafter.logits(so_far, np.array([*ids, *tokens[:known]]), drafts)
        np.testing.assert_allclose(logits, expected, 0, TOLERANCE)
        is_right = np.equal(drafts, tokens[known : known + COUNT]) & np.isfinite(logits[:, ALLOWED]).any(1)
        counts.append(int(is_right.cumprod().sum()))
        known += 1 + counts[-1]
    return counts


@pytest.mark.parametrize(
    ("family", "kind", "options"),
    [
        ("qwen3.5-moe", drafters.Mtp, {}),
        slow("llama", drafters.DraftModel, {}),
        slow("mamba2", drafters.DraftModel, {}),
        slow("llama", drafters.Eagle3, {}),
        slow("llama", drafters.DFlash, {}),
        slow("gemma4-shared", drafters.OrderedGemma4Assistant, {}),
        slow("gemma4-moe", drafters.Gemma4Assistant, {"tensor_parallel_size": 2}),
        slow("gemma2", drafters.SpeculatorsEagle3, {"tensor_parallel_size": 2, "unroll_layers": True}),
        slow("qwen3.5", drafters.SpeculatorsDFlash, {"attention_backend": "xla", "async_scheduling": False}),
        slow("qwen3.5", drafters.Mtp, {"attention_backend": "xla"}),
        slow("qwen3-next", drafters.Mtp, {"tensor_parallel_size": 2}),
        slow("glm4-moe", drafters.Mtp, {"all_buckets": True}),
        slow("deepseek_v3", drafters.Mtp, {}),
        slow("nemotron-h", drafters.NemotronMtp, {}),
        slow("qwen3.5", drafters.Mtp, {"attention_backend": "pallas-triton", "block_size": 16}),
        slow("qwen3.5", drafters.Mtp, {"attention_backend": "pallas-tpu", "block_size": 16}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_logits_over_rows_chunks_and_a_prefix_hit(start, folder_of, tmp_path, monkeypatch, family, kind, options):
    drafter = kind(folder_of(family), tmp_path)
    target = drafter.target
    llm = start(drafter.target_folder, speculative_config=drafter.config | ALWAYS, **options)
    recorded = record_logits(llm, monkeypatch)
    only_allowed = np.where(np.isin(np.arange(300), ALLOWED), 0, -np.inf)
    compilations = events.compilations()
    counts = []
    opening = [[8, 9, 10], target.random_rows(18)]
    for ending, least_hit in [([11, 12], 0), ([13, 14, 15], 16)]:
        recorded.clear()
        parts = [*opening, ending]
        [output] = llm.generate({"prompt_parts": parts}, greedy(26, logprobs=None, allowed_token_ids=ALLOWED))
        tokens = output.outputs[0].token_ids
        logits = target.logits(target.rows(*parts, tokens[:-1]))[-26:].numpy()
        assert tokens == (logits + only_allowed).argmax(1).tolist() and output.num_cached_tokens >= least_hit
        counts += accepted_counts(drafter, target.rows(*parts), [8, 9, 10, *[-1] * 18, *ending], tokens, recorded, 5)
    assert events.compilations() == compilations
    assert len(set(counts)) > 1, "no round went on from the middle of a draft"


@pytest.mark.parametrize(
    ("family", "kind", "changes", "options", "message"),
    [
        ("llama", None, {}, {}, "only these model types have an MTP head"),
        ("qwen3.5", None, {}, {}, "has no mtp_num_hidden_layers"),
        ("qwen3-next", None, {}, {}, "lack the tensor mtp"),
        ("llama", drafters.DraftModel, {"vocab_size": 400}, {}, "must share a tokenizer"),
        ("llama", drafters.DraftModel, {}, {"num_speculative_tokens": None}, "needs num_speculative_tokens"),
        ("llama", drafters.Eagle3, {}, {"method": "dflash"}, "of the method eagle3, not dflash"),
        ("llama", drafters.Eagle3, {"eagle_aux_hidden_state_layer_ids": [2, 16, 29]}, {}, "the model has 3 layers"),
        ("llama", drafters.DFlash, {}, {"num_speculative_tokens": 5}, "drafts at most 4 tokens"),
        ("llama", drafters.DFlash, {"selector_rank": 8}, {}, "sets selector_rank"),
        ("llama", drafters.DFlash, {"dflash_config": {}}, {}, "its config lacks 'target_layer_ids'"),
    ],
)
def test_refusals_name_the_cause(start, folder_of, tmp_path, family, kind, changes, options, message):
    config = {"method": "mtp"}
    if kind:
        config = kind(folder_of(family), tmp_path).config
        file = tmp_path / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(ValueError, match=message):
        start(family, speculative_config=config | {"num_speculative_tokens": 2} | options)


def test_a_recurrent_draft_model_is_refused(start, folder_of):
    with pytest.raises(ValueError, match="its layer 0 is recurrent"):
        start(speculative_config={"model": folder_of("lfm2"), "num_speculative_tokens": 2})
