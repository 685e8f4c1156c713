"""Tiny classifiers and reward models, and what transformers makes of them."""

import json

import numpy as np
import safetensors.torch
import torch
import transformers

from tests.support import tiny, tiny_types

SEQUENCE = transformers.AutoModelForSequenceClassification
TOKEN = transformers.AutoModelForTokenClassification
# This has the form of a reranker's, with few enough bytes for a tiny context.
SCORE_TEMPLATE = (
    'I:{{ messages | selectattr("role", "eq", "system") | map(attribute="content") | first | default("find") }}\n'
    'Q:{{ messages | selectattr("role", "eq", "query") | map(attribute="content") | first }}\n'
    'D:{{ messages | selectattr("role", "eq", "document") | map(attribute="content") | first }}</s>A:'
)


def templated(query, document, instruction="find"):
    return f"I:{instruction}\nQ:{query}\nD:{document}</s>A:"


def save_classifier(folder, family="llama", kind=SEQUENCE, seed=0, **changes):
    """Saves a model with a head, and returns it."""
    torch.manual_seed(seed)
    config = tiny.CONFIGS[family]() if family in tiny.CONFIGS else tiny_types.config_of(family, tiny.SHAPE)
    config.update(changes)
    tiny.randomised(kind.from_config(config)).save_pretrained(folder)
    tiny.save_tokenizer(folder)
    return kind.from_pretrained(folder, attn_implementation="eager").requires_grad_(False)


def add_head(folder, architecture, head, **changes):
    """Gives a saved language model a head in place of its own, for architectures that transformers has no class for."""
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    tensors = {name: tensor for name, tensor in tensors.items() if "lm_head" not in name}
    tensors |= {f"score.{name}": tensor for name, tensor in tiny.randomised(head).state_dict().items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"architectures": [architecture]} | changes))
    return head.requires_grad_(False)


def rows_of(model, *parts):
    """Joins lists of ids and arrays of rows."""
    table = model.get_input_embeddings()
    return np.concatenate([table(torch.tensor(part)).numpy() if isinstance(part, list) else part for part in parts])


def random_rows(model, count, seed=0):
    table = rows_of(model, list(range(100)))
    return np.random.default_rng(seed).normal(0, table.std(), (count, table.shape[1])).astype(np.float32)


def logits_of(model, *parts):
    """Ids alone go in as ids, since transformers sees padding only there."""
    if all(isinstance(part, list) for part in parts):
        return model(input_ids=torch.tensor([[token for part in parts for token in part]]), use_cache=False).logits[0]
    return model(inputs_embeds=torch.tensor(rows_of(model, *parts))[None], use_cache=False).logits[0]


def assert_close(found, expected):
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(found, expected, 2e-4, 2e-4)
