"""Adapters and soft prompts as peft writes them, each with peft's own model as its reference."""

import copy

import peft
import torch

from tests.support.reference import Reference


def save_adapter(base, folder, config, seed=0, vocab_size=None, reference=None, **how):
    """`vocab_size` resizes the embedding first, as for added tokens."""
    reference = reference or Reference(base)
    torch.manual_seed(seed)
    if vocab_size:
        reference.model.resize_token_embeddings(vocab_size, mean_resizing=False)
        for layer in (reference.model.get_input_embeddings(), reference.model.get_output_embeddings()):
            layer.weight.data[len(layer.weight) - 6 :].normal_(0, 0.3)
    reference.model = trained(reference.model, config)
    reference.model.save_pretrained(folder, **how)
    return reference


def trained(base, config):
    """As if all that peft would train had been trained."""
    model = peft.get_peft_model(base, copy.deepcopy(config))
    for name, parameter in model.named_parameters():
        if "lora_" in name and "magnitude" not in name:
            parameter.data = torch.normal(0, 0.1, parameter.shape)
        elif parameter.requires_grad and "prompt_encoder" not in name:
            parameter.data += torch.normal(0, 0.1, parameter.shape)
    return model.requires_grad_(False).eval()
