"""Reads a probe of SmolLM2's mood at every token that it generates."""

import timeit

import numpy as np
import torch
import transformers

from intarsia import LLM, Hook, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYER = 15
TOKENS = 48
GLAD = ["wonderful", "delightful", "joyful", "lovely", "fantastic", "cheerful"]
SAD = ["terrible", "dreadful", "miserable", "horrible", "awful", "gloomy"]
PROMPTS = [f"When she heard the {kind} news, she felt" for kind in ("good", "great", "bad", "sad")]

model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")  # On a CPU, this is its faster type.
hook = Hook(
    name="mood", at=LAYER, function=lambda weights, x, at: (x, x @ weights), weights=np.zeros(model.config.hidden_size)
)
llm = LLM(MODEL, hooks=[hook], max_num_batched_tokens=32, max_model_len=512)
ids = [llm.get_tokenizer().encode(prompt) for prompt in PROMPTS]


def mean_state(words: list[str]) -> np.ndarray:
    with llm.session([f"The whole day was {word}" for word in words], hidden_states_layer=LAYER) as session:
        return session.hidden.mean(0)


probe = mean_state(GLAD) - mean_state(SAD)
probe /= np.linalg.norm(probe)
llm.update_weights(probe, hook="mood")


def with_a_hook() -> np.ndarray:
    params = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True, hooks=["mood"])
    return np.array([output.outputs[0].hooks["mood"] for output in llm.generate(ids, params, use_tqdm=False)])


@torch.inference_mode()
def with_transformers() -> np.ndarray:
    scores = []
    batch = {"input_ids": torch.tensor(ids), "attention_mask": torch.ones(np.shape(ids))}
    layer = model.model.layers[LAYER]
    with layer.register_forward_pre_hook(lambda _, inputs: scores.append(inputs[0] @ torch.tensor(probe))):
        model.generate(**batch, do_sample=False, min_new_tokens=TOKENS, max_new_tokens=TOKENS)
    return torch.cat(scores, 1).numpy()


moods = with_a_hook()
their_moods = with_transformers()
for prompt, mood in zip(PROMPTS, moods[:, len(ids[0]) :], strict=True):
    print(f"{prompt}: {np.round(mood[:10]).astype(int)} ...")
ours, theirs = (min(timeit.repeat(read, number=1, repeat=3)) for read in (with_a_hook, with_transformers))
print(f"Intarsia: {ours:.2f} s. transformers: {theirs:.2f} s, or {theirs / ours:.1f} times as long")
