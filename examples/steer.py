"""Steers SmolLM2's mood with a difference of its hidden states, and plots the effect against the scale."""

import matplotlib.pyplot as plt
import numpy as np

from intarsia import LLM, SamplingParams

LAYER = 15
SCALES = [-1.5, -1, -0.5, 0, 0.5, 1, 1.5]
GLAD = ["wonderful", "delightful", "joyful", "lovely", "fantastic", "cheerful"]
SAD = ["terrible", "dreadful", "miserable", "horrible", "awful", "gloomy"]
PROMPT = "I went to the new restaurant yesterday, and I thought that it was"

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", max_num_batched_tokens=16, max_model_len=512)


def mean_state(words: list[str]) -> np.ndarray:
    params = SamplingParams(max_tokens=1, return_hidden_states="last", hidden_states_layer=LAYER)
    outputs = llm.generate([f"The whole day was {word}" for word in words], params, use_tqdm=False)
    return np.mean([output.outputs[0].hidden_states for output in outputs], axis=0)


direction = (mean_state(GLAD) - mean_state(SAD)) / 2

# The effect is measured on two words that the direction was not made from. All scales run in one batch.
good, bad = (llm.get_tokenizer().encode(word)[0] for word in (" good", " bad"))
all_params = [
    SamplingParams(
        temperature=0,
        max_tokens=10,
        logprob_token_ids=[good, bad],
        steering=[{"layer": LAYER, "rows": direction, "scale": scale}],
    )
    for scale in SCALES
]
effects = []
for scale, output in zip(SCALES, llm.generate([PROMPT] * len(SCALES), all_params, use_tqdm=False), strict=True):
    logprobs = output.outputs[0].logprobs[0]
    effects.append(logprobs[good].logprob - logprobs[bad].logprob)
    print(f"scale {scale:+.1f}: {effects[-1]:+5.1f} {output.outputs[0].text!r}")

plt.plot(SCALES, effects, marker="o")
plt.xlabel(f"Scale of the steering at layer {LAYER}")
plt.ylabel('Log odds of "good" against "bad"')
plt.savefig("steering.png")
