"""Writes stored files into a new folder. Run it in a checkout of the release, as README.md in this folder says."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from intarsia import LLM
from tests.conftest import SMALL
from tests.support import tiny, tiny_vision
from tests.support.reference import Reference

TOKENS = 8


def run_command(*arguments):
    subprocess.run([sys.executable, "-m", "intarsia", *map(str, arguments)], check=True)


def save_expected(path, prompt, prompt_ids, logprobs_after):
    """Greedy decoding by transformers, with its logprobs over the whole vocabulary."""
    logprobs = []
    for _ in range(TOKENS):
        logprobs.append(logprobs_after([int(row.argmax()) for row in logprobs]))
    np.savez(path, prompt=prompt, prompt_token_ids=prompt_ids, logprobs=np.array(logprobs))


def write_int8(source, target):
    tiny.save_model("llama", source)
    run_command("convert", source, target / "model", "--quantization=int8")
    reference = Reference(source)
    for weight in reference.model.parameters():
        if weight.ndim == 2:
            scales = weight.abs().amax(1, keepdim=True) / 127
            weight.data = (weight / scales).round() * scales
    ids = transformers.AutoTokenizer.from_pretrained(source).encode("Stored in bytes")
    save_expected(
        target / "expected.npz",
        "Stored in bytes",
        ids,
        lambda more: reference.logprobs(reference.embed(ids + more))[-1],
    )


def write_batch(int8, target):
    """The results of a run that stopped after three of five lines. Equal lines get ids that count up."""
    body = {"prompt": str(np.load(int8 / "expected.npz")["prompt"]), "temperature": 0, "ignore_eos": True}
    lines = []
    for name, count in [("same", 2), ("same", 2), ("café", 5), ("same", 2), ("last", TOKENS)]:
        own = body | {"max_tokens": count, "return_token_ids": True}
        lines.append(json.dumps({"custom_id": name, "url": "/v1/completions", "body": own}, ensure_ascii=False) + "\n")
    target.mkdir()
    requests = target / "requests.jsonl"
    requests.write_text("".join(lines[:3]), "utf-8")
    flags = ["--dtype=float32", "--max-num-batched-tokens=1", "--served-model-name=tiny"]
    run_command("run-batch", int8 / "model", *flags, "-i", requests, "-o", target / "results.jsonl")
    requests.write_text("".join(lines), "utf-8")


def write_vision(family, source, target):
    tiny_vision.save_model(family, source)
    # Real checkpoints are in bfloat16, in which the tiny weights are exact.
    transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.bfloat16).save_pretrained(source)
    run_command("convert", source, target / "model")
    image = tiny_vision.picture(50, 23)
    image.save(target / "image.png")
    [rows] = LLM(source, **SMALL | {"max_num_batched_tokens": 1, "max_model_len": 400}).encode_images(image)
    np.savez(target / "image_rows.npz", **rows.to_dict())

    reference = tiny_vision.VisionReference(source)
    prompt = f"See {tiny_vision.PLACEHOLDERS.get(family, '<image>')} now"
    inputs = reference.inputs(prompt, [image])
    save_expected(
        target / "expected.npz", prompt, inputs["input_ids"][0], lambda more: reference.logprobs(inputs, more)[-1]
    )


folder = Path(sys.argv[1])
folder.mkdir()
sources = Path(tempfile.mkdtemp())
write_int8(sources / "int8", folder / "int8")
write_batch(folder / "int8", folder / "batch1")
for family in ("idefics3", "qwen"):
    write_vision(family, sources / family, folder / family)
shutil.rmtree(sources)
# Orbax notes there which folder it wrote to. Nothing reads that.
for marker in folder.rglob("commit_success.txt"):
    marker.write_text("Committed.\n")
