import jax
import numpy as np
import pytest
import torch

from intarsia import load_differentiable
from tests.support.plain_loop import as_cache
from tests.support.tiny import HIDDEN, quick_and_slow

SLOW = ["qwen3", "qwen3.5-moe", "nemotron-h", "mamba2", "lfm2", "gpt-oss", "gemma4-shared", "gemma4-moe", "granite"]
SLOW += ["deepseek_v3"]


@pytest.mark.parametrize("family", quick_and_slow(["llama", "gemma2", "gpt2"], SLOW))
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
    beside = {}
    if family == "gemma4-shared":
        beside["per_layer_inputs"] = model.get_decoder().get_per_layer_inputs(torch.tensor(ids), None)
    expected = -model(inputs_embeds=fed, **beside).logits.log_softmax(-1)[:, -1, 7].sum()
    expected.backward()
    assert value == pytest.approx(expected.item(), abs=1e-4)
    np.testing.assert_allclose(gradient, rows.grad, 0, 1e-4 * float(rows.grad.abs().max()))
    assert np.abs(gradient[~is_token]).max(1).min() > 0
    # The final norm undoes this one, so its gradient is zero but for rounding.
    of_weights["layers"].get(model.config.num_hidden_layers - 1, {}).pop("scalar", None)
    for path, one in jax.tree.leaves_with_path(of_weights):
        # A router's correction only chooses, and a choice has no gradient.
        assert (np.abs(one).max() > 0) == ("correction" not in jax.tree_util.keystr(path)), path


@pytest.mark.parametrize("family", quick_and_slow(["gemma2"], ["llama", "gpt2", "gpt-oss", "ministral3"]))
def test_the_gradient_of_a_kv_prefix_matches_torch(folder_of, reference_of, family):
    logits, weights = load_differentiable(folder_of(family))
    model = reference_of(family).model
    random = np.random.default_rng(0)
    cache = as_cache([], [])
    model(torch.tensor(random.integers(0, 256, (1, 30))), cache=cache)
    keys = torch.cat([layer.keys for layer in cache.layers]).requires_grad_()
    values = torch.cat([layer.values for layer in cache.layers]).requires_grad_()
    ids = random.integers(0, 256, (2, 5))

    def loss(prefix):
        found = logits(weights, ids, np.zeros((2, 5, HIDDEN)), np.ones((2, 5), bool), prefix)
        return -jax.nn.log_softmax(found)[:, -1, 7].sum()

    value, gradient = jax.value_and_grad(loss)({"keys": keys.detach().numpy(), "values": values.detach().numpy()})
    outputs = [model(torch.tensor(own[None]), cache=as_cache(keys, values)) for own in ids]
    expected = -sum(output.logits.log_softmax(-1)[0, -1, 7] for output in outputs)
    expected.backward()
    assert value == pytest.approx(expected.item(), abs=1e-4)
    for name, half in [("keys", keys), ("values", values)]:
        np.testing.assert_allclose(gradient[name], half.grad, 0, 1e-4 * float(half.grad.abs().max()))


@pytest.mark.parametrize(
    ("family", "shape", "message"),
    [("lfm2", (3, 2, 4, 12), "its layer 0 is recurrent"), ("llama", (3, 4, 2, 12), r"\(\.\.\., 3, 2, P, 12\)")],
)
def test_a_kv_prefix_that_does_not_fit(folder_of, family, shape, message):
    logits, weights = load_differentiable(folder_of(family))
    prefix = {"keys": np.ones(shape), "values": np.ones(shape)}
    with pytest.raises(ValueError, match=message):
        logits(weights, np.array([1]), np.zeros((1, HIDDEN)), np.array([True]), prefix)
