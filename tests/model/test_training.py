import jax
import numpy as np
import pytest
import torch

from intarsia import load_differentiable
from tests.support.tiny import HIDDEN


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3", "gpt2"])
def test_logits_and_the_gradient_of_the_rows_match_torch(folder_of, reference_of, family):
    (logits, weights), model, random = (
        load_differentiable(folder_of(family)),
        reference_of(family).model,
        np.random.default_rng(0),
    )
    ids, is_token = random.integers(0, 256, (2, 12)), random.random((2, 12)) < 0.5
    embeds = random.normal(0, 0.3, (2, 12, HIDDEN)).astype(np.float32)

    def loss(embeds, weights):
        return -jax.nn.log_softmax(logits(weights, ids, embeds, is_token))[:, -1, 7].sum()

    value, (gradient, of_weights) = jax.jit(jax.value_and_grad(loss, (0, 1)))(embeds, weights)
    rows = torch.tensor(embeds, requires_grad=True)
    fed = torch.where(torch.tensor(is_token)[..., None], model.get_input_embeddings()(torch.tensor(ids)), rows)
    expected = -model(inputs_embeds=fed).logits.log_softmax(-1)[:, -1, 7].sum()
    expected.backward()
    assert value == pytest.approx(expected.item(), abs=1e-4)
    np.testing.assert_allclose(gradient, rows.grad, 0, 1e-4 * float(rows.grad.abs().max()))
    assert np.abs(gradient[~is_token]).max(1).min() > 0
    assert all(np.abs(one).max() > 0 for one in jax.tree.leaves(of_weights))
