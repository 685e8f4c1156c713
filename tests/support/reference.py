"""What transformers makes of the same rows, with no cache and no batching."""

import numpy as np
import torch
import transformers

from intarsia import SamplingParams

TOLERANCE = 5e-3
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FEW_BUCKETS = {"max_num_batched_tokens": 16, "max_model_len": 512}  # for a real model


def greedy(count=8, **more):
    return SamplingParams(**{"temperature": 0, "max_tokens": count, "ignore_eos": True, "logprobs": 5} | more)


class Reference:
    def __init__(self, folder, dtype="float32", **options):
        options |= {"dtype": dtype, "attn_implementation": "eager"}
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
        self.model.requires_grad_(False)

    def embed(self, ids):
        return self.model.get_input_embeddings()(torch.as_tensor(ids, dtype=torch.long)).float().numpy()

    def rows(self, *parts):
        """Joins lists of ids and arrays of rows."""
        return np.concatenate([self.embed(part) if isinstance(part, list) else part for part in parts])

    def random_rows(self, count, seed=0):
        """Of the embeddings' scale, but no token's."""
        table = self.embed(range(100))
        return np.random.default_rng(seed).normal(0, table.std(), (count, table.shape[1])).astype(np.float32)

    def forward(self, rows, ids=None, **options):
        """A model that reads ids beside its rows gets `ids`, or else the pad id wherever a row is no token's."""
        rows = torch.tensor(rows)[None].to(self.model.dtype)
        if getattr(self.model.config, "hidden_size_per_layer_input", 0):
            ids = self.ids_of(rows[0]) if ids is None else torch.tensor(ids)
            options["per_layer_inputs"] = self.model.get_decoder().get_per_layer_inputs(ids[None], None)
        return self.model(inputs_embeds=rows, use_cache=False, **options)

    def ids_of(self, rows):
        is_equal = (rows[:, None] == torch.tensor(self.embed(range(self.model.config.vocab_size)))).all(2)
        return torch.where(is_equal.any(1), is_equal.int().argmax(1), self.model.config.pad_token_id)

    def logits(self, rows):
        return self.forward(rows).logits[0].float()

    def states(self, rows, layer=-1):
        return self.forward(rows, output_hidden_states=True).hidden_states[layer][0].numpy()

    def with_latent_steps(self, rows, count):
        for _ in range(count):
            rows = np.concatenate([rows, self.states(rows)[-1:]])
        return rows

    def logprobs(self, rows):
        return self.logits(rows).log_softmax(-1).numpy()

    def generate(self, rows, count, process=lambda logits, tokens: logits):
        tokens = []
        for _ in range(count):
            tokens.append(int(process(self.logits(self.rows(rows, tokens))[-1], tokens).argmax()))
        return tokens

    def assert_same(self, output, rows, count=8):
        """All `count` greedy tokens, and their logprobs within the tolerance."""
        [choice] = output.outputs
        assert_complete(choice, count)
        assert_greedy(choice, self.logprobs(self.rows(rows, choice.token_ids[:-1]))[-count:])


def assert_complete(choice, count):
    """A request that failed or stopped early has right tokens too, so comparing them is not enough."""
    assert (choice.finish_reason, len(choice.token_ids)) == ("length", count), choice


def assert_greedy(choice, expected):
    """`expected` has the reference's logprobs over the vocabulary, for each generated position."""
    assert choice.token_ids == expected.argmax(1).tolist()
    for token, found, row in zip(choice.token_ids, choice.logprobs, expected, strict=True):
        assert token in found
        assert_logprobs(found, row)
        # The listed tokens are the likeliest. Values are compared, since ids may swap in a tie.
        np.testing.assert_allclose(np.sort(row[list(found)]), np.sort(row)[-len(found) :], 0, TOLERANCE)


def assert_logprobs(found, expected):
    assert found
    np.testing.assert_allclose([entry.logprob for entry in found.values()], expected[list(found)], 0, TOLERANCE)


def first_logprobs(output):
    return np.array([entry.logprob for entry in output.outputs[0].logprobs[0].values()])


def assert_draws_stay_within_top_k_and_top_p(llm, reference, ids):
    logprobs = reference.logprobs(reference.embed(ids))[-1]
    top_k = np.argsort(-logprobs)[:8]
    chances = np.exp(logprobs[top_k]) / np.exp(logprobs[top_k]).sum()
    kept = top_k[chances.cumsum() - chances < 0.7]
    assert 1 < len(kept) < len(top_k)
    params = SamplingParams(n=200, top_k=8, top_p=0.7, seed=0, max_tokens=1, ignore_eos=True)
    [output] = llm.generate(ids, params, use_tqdm=False)
    assert {choice.token_ids[0] for choice in output.outputs} == set(kept.tolist())


def assert_matches(llm, reference):
    """Compares an engine with transformers through ids and rows, and shows that one changed row would be noticed."""
    ids = np.random.default_rng(0).integers(0, 256, 70).tolist()
    rows = reference.random_rows(70)
    changed = rows.copy()
    changed[-3] *= -1
    prompts = [ids, *({"prompt_embeds": given} for given in (reference.embed(ids), rows, changed))]
    outputs = llm.generate(prompts, greedy(12), use_tqdm=False)
    for output, fed in zip(outputs, [reference.embed(ids), reference.embed(ids), rows, changed], strict=True):
        reference.assert_same(output, fed, count=12)
    assert np.abs(first_logprobs(outputs[2]) - first_logprobs(outputs[3])).max() > 2 * TOLERANCE
