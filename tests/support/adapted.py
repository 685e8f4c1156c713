"""Adapters and soft prompts as peft writes them, each with peft's own model as its reference."""

import peft
import torch

from tests.support.reference import Reference


def save_adapter(base, folder, config, seed=0):
    reference = Reference(base)
    torch.manual_seed(seed)
    model = peft.get_peft_model(reference.model, config)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data = torch.normal(0, 0.1, parameter.shape)
    model.save_pretrained(folder)
    reference.model = model.requires_grad_(False).eval()
    return reference
