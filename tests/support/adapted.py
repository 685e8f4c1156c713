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


def on_fused_experts(*parameters, **more):
    """LoRA on the parameters in which transformers 5 holds all of a layer's experts."""
    parameters = [f"experts.{name}" for name in parameters or ("gate_up_proj", "down_proj")]
    usual = {"r": 2, "lora_alpha": 5, "target_modules": ["q_proj"], "target_parameters": parameters}
    return peft.LoraConfig(**usual | more)


class ExpertModules(torch.nn.ModuleList):
    """A layer's gated experts as transformers 4 had them, with a linear module for each matrix."""

    def __init__(self, fused, names):
        super().__init__()
        self.names = names
        for gate_up, down in zip(fused.gate_up_proj, fused.down_proj, strict=True):
            expert = torch.nn.ModuleDict()
            for name, weight in zip(names, (*gate_up.chunk(2), down), strict=True):
                expert[name] = torch.nn.Linear(*weight.shape[::-1], bias=False)
                expert[name].weight.data = weight.data
            self.append(expert)

    def forward(self, x, chosen, weights):
        y = torch.zeros_like(x)
        for number, expert in enumerate(self):
            gate, up, down = (expert[name] for name in self.names)
            share = (weights * (chosen == number)).sum(1, keepdim=True)
            y += share * down(torch.nn.functional.silu(gate(x)) * up(x))
        return y


def with_expert_modules(base, names=("gate_proj", "up_proj", "down_proj")):
    """Returns a reference on whose experts peft puts LoRA module by module."""
    reference = Reference(base)
    for layer in reference.model.model.layers:
        if hasattr(layer.mlp, "experts"):
            layer.mlp.experts = ExpertModules(layer.mlp.experts, names)
    reference.model.config.model_type = "experts_apart"  # peft would turn a known type's targets into parameters.
    return reference
