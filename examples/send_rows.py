"""Sends a prompt as embedding rows to a running server, and the same prompt as text.

Start the server with `make serve`. This client needs torch, transformers and openai.
"""

import base64
import io

import openai
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL, TEXT = "HuggingFaceTB/SmolLM2-135M-Instruct", "The capital of France is"

ids = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
rows = AutoModelForCausalLM.from_pretrained(MODEL, dtype="bfloat16").get_input_embeddings()(ids)
torch.save(rows, file := io.BytesIO())

client = openai.OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="unused")
from_rows = client.completions.create(
    model=MODEL, prompt=None, temperature=0, extra_body={"prompt_embeds": base64.b64encode(file.getvalue()).decode()}
)
from_text = client.completions.create(model=MODEL, prompt=TEXT, temperature=0)
print("from rows:", from_rows.choices[0].text)
print("from text:", from_text.choices[0].text)
