"""Trains a LoRA adapter with TRL's GRPO, on prompts that hold a row, and samples from a running server.

Each row is the mean of three words' embeddings, and so is no token's. SmolLM2 learns to say what kind of words they
were. This trainer needs trl and peft, and not vllm. It must share a disk with the server, which is started with:

    intarsia serve HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32 --enable-lora --allow-runtime-lora-updating
"""

import itertools
import os
import tempfile
from typing import Any

import datasets
import httpx
import peft
import torch
import transformers
import trl

from intarsia.client import json_body

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = {
    " animal": " dog horse cow lion rabbit sheep",
    " fruit": " apple banana peach grape mango cherry",
    " color": " red blue green yellow purple pink",
    " metal": " iron copper zinc silver nickel tin",
}
SAMPLES = 8

server = httpx.Client(base_url=os.environ.get("SERVER_URL", "http://127.0.0.1:8000"), timeout=600)
folder = tempfile.TemporaryDirectory()
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
table = model.get_input_embeddings().weight.detach()
BEFORE, AFTER = tokenizer.encode("The"), tokenizer.encode(" is a kind of")

triples = [(kind, ids) for kind, words in WORDS.items() for ids in itertools.combinations(tokenizer.encode(words), 3)]
rows = torch.stack([table[list(ids)].mean(0) for _, ids in triples])
# TRL hands only the column `prompt` to a rollout, so that column holds the number of the row.
dataset = datasets.Dataset.from_list(
    [{"prompt": str(number), "kind": kind} for number, (kind, _) in enumerate(triples)]
)

# For the loss, TRL gives the model only ids. So the rows get ids of their own, which follow those of the vocabulary.
model.set_input_embeddings(torch.nn.Embedding.from_pretrained(torch.cat([table, rows])))


def post(path: str, **body: Any) -> httpx.Response:
    return server.post(path, json=json_body(body)).raise_for_status()


def roll_out(prompts: list[str], trainer: trl.GRPOTrainer) -> dict[str, list[Any]]:
    trainer.model.save_pretrained(folder.name, save_embedding_layers=False)
    post("/v1/load_lora_adapter", lora_name="policy", lora_path=folder.name, load_inplace=True)

    rollouts: dict[str, list[Any]] = {"prompt_ids": [], "completion_ids": [], "logprobs": []}
    for number in map(int, prompts[::SAMPLES]):  # TRL repeats each prompt once for each sample.
        parts = [
            {"type": "token_ids", "token_ids": BEFORE},
            {"type": "prompt_embeds", "data": rows[number]},
            {"type": "token_ids", "token_ids": AFTER},
        ]
        params = {"n": SAMPLES, "max_tokens": 1, "temperature": 1.0, "top_p": 1.0, "logprobs": 0}
        response = post("/inference/v1/generate", model="policy", prompt_parts=parts, sampling_params=params)
        for choice in response.json()["choices"]:
            rollouts["prompt_ids"].append([*BEFORE, len(table) + number, *AFTER])
            rollouts["completion_ids"].append(choice["token_ids"])
            rollouts["logprobs"].append([entry["logprob"] for entry in choice["logprobs"]["content"]])
    return rollouts


def names_the_kind(completions: list[str], kind: list[str], **_: Any) -> list[float]:
    return [float(completion == expected) for completion, expected in zip(completions, kind, strict=True)]


config = trl.GRPOConfig(
    output_dir=folder.name,
    max_steps=12,
    per_device_train_batch_size=8 * SAMPLES,
    num_generations=SAMPLES,
    learning_rate=1e-3,
    bf16=False,
    gradient_checkpointing=False,
    save_strategy="no",
    logging_steps=1,
)
trainer = trl.GRPOTrainer(
    model,
    reward_funcs=names_the_kind,
    args=config,
    train_dataset=dataset,
    processing_class=tokenizer,
    peft_config=peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
    rollout_func=roll_out,
)
trainer.train()

rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
print("reward at each step:", " ".join(f"{reward:.2f}" for reward in rewards))
