"""Trains a document into a short KV prefix, and has SmolLM2 answer from that alone."""

import os
import timeit

import jax
import numpy as np
import optax
import torch
import transformers

from intarsia import LLM, SamplingParams, load_differentiable

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = int(os.environ.get("STEPS", 40))
PREFIX_LENGTH = 8
ANSWER_LENGTH = 16
FACTS = {"capital": "Velmora", "currency": "the drell", "main river": "the Oskan", "national bird": "the heron"}
DOCUMENT = "Quenland is a small island country in the far north, with long winters and a rocky coast. "
DOCUMENT += " ".join(f"The {topic} of Quenland is {fact}." for topic, fact in FACTS.items())
STUDIED = ["The {} of Quenland is", "Q: What is Quenland's {}?\nA: It is", "As its {}, Quenland has"]
ASKED = "Everyone knows that Quenland's {} is"

llm = LLM(MODEL, max_num_batched_tokens=64, max_model_len=512)
tokenizer = llm.get_tokenizer()
document = tokenizer.encode(DOCUMENT)

# The prefix starts as the document's first positions, and learns to give the facts.
[prefix] = llm.encode_prefix(document[:PREFIX_LENGTH], use_tqdm=False)
pairs = [(form.format(topic), f" {fact}.") for form in STUDIED for topic, fact in FACTS.items()]
examples = [(tokenizer.encode(question), tokenizer.encode(answer)) for question, answer in pairs]
ids = np.zeros((len(examples), max(len(question + answer) for question, answer in examples)), int)
is_answer = np.zeros(ids.shape, bool)
for index, (question, answer) in enumerate(examples):
    ids[index, : len(question + answer)] = question + answer
    is_answer[index, len(question) : len(question + answer)] = True

logits, weights = load_differentiable(MODEL)
no_rows = np.zeros_like(llm.embed_tokens(ids[0]))
optimiser = optax.adam(0.03)


@jax.jit
def train(learned: dict, state: optax.OptState, weights: dict) -> tuple[dict, optax.OptState]:
    def loss(learned: dict) -> jax.Array:
        predicted = logits(weights, ids, no_rows, np.ones_like(is_answer), learned)[:, :-1]
        return optax.softmax_cross_entropy_with_integer_labels(predicted, ids[:, 1:]).mean(where=is_answer[:, 1:])

    updates, state = optimiser.update(jax.grad(loss)(learned), state)
    return optax.apply_updates(learned, updates), state


learned = {"keys": prefix["keys"], "values": prefix["values"]}
state = optimiser.init(learned)
for _ in range(STEPS):
    learned, state = train(learned, state, weights)
learned = jax.tree.map(np.array, learned)

llm.load_soft_prompt("quenland", learned)
model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")  # On a CPU, this is its faster type.
questions = [ASKED.format(topic) for topic in FACTS]


def with_intarsia() -> list[str]:
    llm.reset_prefix_cache()
    prompts = [{"prompt_parts": [{"type": "soft_prompt", "name": "quenland"}, question]} for question in questions]
    params = SamplingParams(temperature=0, max_tokens=ANSWER_LENGTH, ignore_eos=True)
    return [output.outputs[0].text for output in llm.generate(prompts, params, use_tqdm=False)]


@torch.inference_mode()
def with_transformers() -> list[str]:
    cache = transformers.DynamicCache()
    for layer, halves in enumerate(zip(learned["keys"], learned["values"], strict=True)):
        cache.update(*(torch.tensor(half).repeat(len(questions), 1, 1, 1) for half in halves), layer)
    batch = tokenizer(questions, padding=True, padding_side="left", return_tensors="pt")
    ones = torch.ones(len(questions), PREFIX_LENGTH, dtype=torch.long)
    ids, mask = (torch.cat([ones, batch[name]], 1) for name in ("input_ids", "attention_mask"))
    options = {"do_sample": False, "min_new_tokens": ANSWER_LENGTH, "max_new_tokens": ANSWER_LENGTH}
    return tokenizer.batch_decode(model.generate(ids, attention_mask=mask, cache=cache, **options)[:, -ANSWER_LENGTH:])


answers = with_intarsia()
their_answers = with_transformers()
print(f"{len(document)} tokens in {PREFIX_LENGTH} positions:")
for question, answer in zip(questions, answers, strict=True):
    print(question + answer.partition(".")[0])
ours, theirs = (min(timeit.repeat(answer, number=1, repeat=3)) for answer in (with_intarsia, with_transformers))
print(f"Intarsia: {ours:.2f} s. transformers: {theirs:.2f} s, or {theirs / ours:.1f} times as long")
