"""Measures how far int8 is from transformers' float32 after a soft prompt and after a picture's rows.

Their outliers differ from those of tokens. The text after the rows is an answer that transformers samples.
"""

import numpy as np
import torch
import transformers
from PIL import Image
from scipy.special import log_softmax

from benchmarks.accuracy import mean_divergence
from benchmarks.draft_rows import ABOUT_THE_PICTURE, PICTURE, QUESTIONS, VISION_MODEL, trained_soft_prompt
from benchmarks.engines import Intarsia

TEXT_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
ANSWER_TOKENS = 48
PROMPTS = 4


def after_rows(name: str, rows: torch.Tensor) -> tuple[transformers.PreTrainedModel, list[torch.Tensor]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    questions = [torch.tensor(tokenizer.encode(f"Q: {question}\nA:")) for question in QUESTIONS[:PROMPTS]]
    return model, [torch.cat([rows, model.get_input_embeddings()(ids)]) for ids in questions]


def after_a_picture() -> tuple[transformers.PreTrainedModel, list[torch.Tensor]]:
    processor = transformers.AutoProcessor.from_pretrained(VISION_MODEL, do_image_splitting=False)
    model = transformers.AutoModelForImageTextToText.from_pretrained(VISION_MODEL, dtype=torch.float32)
    model.requires_grad_(False)
    prompts = []
    for question in ABOUT_THE_PICTURE[:PROMPTS]:
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(text=text, images=[Image.open(PICTURE)], return_tensors="pt")
        prompts.append(model(**inputs, output_hidden_states=True).hidden_states[0][0])
    return model, prompts


def report(name: str, model: transformers.PreTrainedModel, prompts: list[torch.Tensor]) -> None:
    engine = Intarsia(model.name_or_path, quantization="int8", max_logprobs=-1, max_num_batched_tokens=16)
    lengths = {"min_new_tokens": ANSWER_TOKENS, "max_new_tokens": ANSWER_TOKENS}
    exact, found = [], []
    torch.manual_seed(0)
    for rows in prompts:
        [answer] = model.generate(inputs_embeds=rows[None], do_sample=True, **lengths)
        whole = torch.cat([rows, model.get_input_embeddings()(answer)])
        exact.append(model(inputs_embeds=whole[None]).logits[0, len(rows) : -1].numpy())
        found.append(engine.logits(answer.tolist(), after_rows=rows.numpy()))
    logprobs = [log_softmax(np.concatenate(logits).astype(np.float64), axis=1) for logits in (exact, found)]
    print(f"{name}: a mean KL of {mean_divergence(*logprobs):.1e}, at {len(logprobs[0])} positions.", flush=True)


if __name__ == "__main__":
    for text_model in TEXT_MODELS:
        soft_prompt = torch.tensor(trained_soft_prompt(text_model))
        report(f"{text_model}, after the question alone", *after_rows(text_model, soft_prompt[:0]))
        report(f"{text_model}, after a soft prompt", *after_rows(text_model, soft_prompt))
    report("After a picture", *after_a_picture())
