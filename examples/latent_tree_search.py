"""Searches a tree of noisy latent steps for those after which SmolLM2 is surest of its next token."""

import timeit

import numpy as np
import torch
import transformers

from intarsia import LLM

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Tom has 3 boxes with 4 apples in each. He eats 2 apples. The number of apples that he has left is"
DEPTH = 12
KEPT = 2
BRANCHES = 3
SCALE = 0.1  # This brings a hidden state to about the size of an embedding.

llm = LLM(MODEL, max_num_batched_tokens=32, max_model_len=512)
model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")  # On a CPU, this is its faster type.
ids = llm.get_tokenizer().encode(PROMPT)
all_noise = np.random.default_rng(0).normal(0, 0.1, (DEPTH, KEPT * BRANCHES, model.config.hidden_size))


def surest(logits: np.ndarray | torch.Tensor) -> tuple[np.ndarray, float]:
    """Returns the parent of each next branch, and the best branch's probability for its likeliest token."""
    best = torch.as_tensor(logits).softmax(1).amax(1).topk(KEPT)
    return best.indices.repeat_interleave(BRANCHES).numpy(), best.values[0].item()


def with_a_session() -> float:
    llm.reset_prefix_cache()
    parents = np.zeros(KEPT * BRANCHES, int)
    with llm.session(ids) as session:
        for noise in all_noise:
            session.select(parents)
            session.feed((SCALE * session.hidden + noise)[:, None])
            parents, confidence = surest(session.logits())
    return confidence


@torch.inference_mode()
def with_transformers() -> float:
    parents = np.zeros(KEPT * BRANCHES, int)
    cache = transformers.DynamicCache()
    hidden = model.model(torch.tensor([ids]), cache=cache).last_hidden_state[:, -1]
    for noise in all_noise:
        cache.reorder_cache(torch.tensor(parents))
        rows = SCALE * hidden[parents] + torch.tensor(noise, dtype=hidden.dtype)
        hidden = model.model(inputs_embeds=rows[:, None], cache=cache).last_hidden_state[:, -1]
        parents, confidence = surest(model.lm_head(hidden))
    return confidence


confidences = [with_a_session(), with_transformers()]
ours, theirs = (min(timeit.repeat(search, number=1, repeat=3)) for search in (with_a_session, with_transformers))
print(f"Intarsia: a confidence of {confidences[0]:.2f} in {ours:.2f} s")
print(f"transformers: a confidence of {confidences[1]:.2f} in {theirs:.2f} s, or {theirs / ours:.1f} times as long")
