"""Samples with Intarsia, trains with torch, and updates the running engine. SmolLM2 learns to write digits."""

import torch
import transformers

from intarsia import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The answer is"
STEPS = 5

# In 16 bits, steps as small as these would be rounded away.
llm = LLM(MODEL, dtype="float32", max_num_batched_tokens=16, max_model_len=512)
model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32").requires_grad_(False)
trained = {name: weight.requires_grad_() for name, weight in model.named_parameters() if "down_proj" in name}
optimiser = torch.optim.Adam(trained.values(), lr=3e-4)


def reward_of(text: str) -> float:
    return sum(character.isdigit() for character in text) / max(len(text), 1)


mean_rewards = []
for step in range(STEPS):
    params = SamplingParams(n=16, max_tokens=8, ignore_eos=True, seed=16 * step)
    [output] = llm.generate(PROMPT, params, use_tqdm=False)
    rewards = torch.tensor([reward_of(sample.text) for sample in output.outputs])
    mean_rewards.append(rewards.mean().item())
    print(f"step {step}: reward {mean_rewards[-1]:.2f}, as in {output.outputs[0].text!r}")

    # REINFORCE, with the group's mean as the baseline.
    ids = torch.tensor([output.prompt_token_ids + sample.token_ids for sample in output.outputs])
    logits = model(ids[:, :-1], logits_to_keep=params.max_tokens).logits
    logprobs = logits.log_softmax(-1).gather(2, ids[:, -params.max_tokens :, None]).sum((1, 2))
    loss = -((rewards - rewards.mean()) * logprobs).mean()
    loss.backward()
    optimiser.step()
    optimiser.zero_grad()

    llm.update_weights(trained)
