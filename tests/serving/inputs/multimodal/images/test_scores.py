"""Compares `ImageRows.scores` with the attention weights of transformers' towers."""

import numpy as np
import pytest
import torch
from transformers.vision_utils import get_vision_window_index

from intarsia import InputError
from intarsia.compile_cache import events
from tests.support.reference import greedy
from tests.support.tiny import quick_and_slow
from tests.support.tiny_vision import PLACEHOLDERS, picture

PICTURE = picture(50, 33)


def attention_weights(reference, layer):
    """Returns (groups, heads, queries, keys) in one of the tower's layers, for each time that it attends."""
    module = [one for one in reference.model.modules() if is_tower_attention(reference.model, one)][layer]
    original = torch.nn.functional.scaled_dot_product_attention
    seen = []
    hooks = []

    def spy(q, k, v, attn_mask=None, scale=None, **options):
        scores = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT * (scale or q.shape[-1] ** -0.5)
        if attn_mask is not None:
            scores = scores + attn_mask if attn_mask.is_floating_point() else scores.masked_fill(~attn_mask, -torch.inf)
        seen.append(scores.softmax(-1))
        return original(q, k, v, attn_mask=attn_mask, scale=scale, **options)

    def use(function):
        return lambda *_: setattr(torch.nn.functional, "scaled_dot_product_attention", function)

    hooks += [module.register_forward_pre_hook(use(spy)), module.register_forward_hook(use(original))]
    inputs = reference.inputs(PLACEHOLDERS.get(reference.family, "<image>"), [PICTURE])
    reference.forward(inputs)
    for hook in hooks:
        hook.remove()
    return seen, inputs


def is_tower_attention(model, module):
    return type(module).__name__.endswith("Attention") and module not in model.get_decoder().modules()


def pooled(by_patch, height, width, merge):
    return by_patch.reshape(-1, height // merge, merge, width // merge, merge).sum((2, 4)).flatten()


def expected_scores(reference, rows):
    family = reference.family
    # These take their features from the last layer but one.
    seen, inputs = attention_weights(reference, -2 if family.startswith(("llava", "mistral3")) else -1)
    if family == "llava":
        return seen[0][0, :, 0, 1:].mean(0)
    if family == "llava-next":
        tile, y, x = rows.positions.T
        return seen[0][:, :, 0, 1:].mean(1).reshape(-1, 4, 4)[tile, y, x] * torch.tensor(tile >= 0)
    if family in ("idefics3", "gemma3"):
        side = int(seen[0].shape[-1] ** 0.5)
        return pooled(seen[0].mean((1, 2)), side, side, 2)
    _, height, width = rows.grid_thw
    if family.startswith(("gemma4", "mistral3")):
        return pooled(seen[0][0, :, : height * width, : height * width].mean((0, 1)), height, width, 2)
    by_row = torch.cat([window[0].mean(0).sum(0) for window in seen]).reshape(-1, 4).sum(1) / (height * width)
    if family == "qwen":  # Its last layer has windows here.
        by_row = by_row[get_vision_window_index(inputs["image_grid_thw"], 2, 24, 4)[0].argsort()]
    return by_row


@pytest.mark.parametrize(
    "family", quick_and_slow(["llava", "llava-next", "idefics3", "qwen", "qwen3-vl", "mistral3"], ["gemma3", "gemma4"])
)
def test_scores_are_the_attention_that_each_row_gets(vision_of, family):
    llm, reference = vision_of(family)
    reference.family = family
    before = events.compilations()
    [plain] = llm.encode_images(PICTURE)
    [scored] = llm.encode_images(PICTURE, return_scores=True)
    assert events.compilations() == before and plain.scores is None
    np.testing.assert_array_equal(scored.rows, plain.rows)
    assert scored.scores.std() > 0.05 * scored.scores.mean()
    np.testing.assert_allclose(scored.scores, expected_scores(reference, scored), 1e-3, 1e-7)


def test_scores_follow_a_selection_and_are_stored_with_it(vision_of, tmp_path):
    llm, _ = vision_of("qwen")
    [rows] = llm.encode_images(PICTURE, return_scores=True)
    best = rows.select(np.argsort(-rows.scores)[:5])
    np.testing.assert_array_equal(np.sort(best.scores), np.sort(rows.scores)[-5:])
    np.savez(tmp_path / "best.npz", **best.to_dict())
    stored = np.load(tmp_path / "best.npz")
    np.testing.assert_array_equal(stored["image_scores"], best.scores)
    assert "image_scores" not in best.to_part()["image_embeds"]
    prompts = [{"prompt": PLACEHOLDERS["qwen"], "multi_modal_data": {"image": image}} for image in (best, stored)]
    first, second = (output.outputs[0] for output in llm.generate(prompts, greedy(3)))
    assert len(first.token_ids) == 3 and first.token_ids == second.token_ids


@pytest.mark.slow
def test_a_model_without_a_tower_has_no_scores(vision_of):
    with pytest.raises(InputError, match="no attention before its projector"):
        vision_of("gemma4-unified")[0].encode_images(PICTURE, return_scores=True)
