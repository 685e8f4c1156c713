"""Tiny random drafters, saved as their authors save them. Each has its logits from transformers' modules.

A drafter's `logits(rows, ids, drafts)` gets the target's rows up to the last token that was drawn, and an id or -1 for
each. It returns the logits from which each of the drafts was to be chosen. Entries and positions are the papers' own.
"""

import copy
import json
import re
import shutil

import numpy as np
import safetensors.torch
import torch
import transformers
from transformers.modeling_layers import MtpModel
from transformers.models.llama import modeling_llama

from tests.support import tiny
from tests.support.reference import Reference
from tests.support.tiny import HIDDEN, SHAPE, VOCAB, randomised

_DRAFT_VOCAB = 200


def _save(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: tensor.detach().clone().contiguous() for name, tensor in tensors.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _renamed(tensors, renamings):
    def name_of(name):
        for pattern, new in renamings:
            name = re.sub(pattern, new, name)
        return name

    return {name_of(name): tensor for name, tensor in tensors.items()}


def _in_vocabulary(logits, ids):
    spread = torch.full((len(logits), VOCAB), -torch.inf)
    spread[:, ids] = logits
    return spread


class _Drafter:
    def __init__(self, target_folder, folder):
        torch.manual_seed(1)
        self.target = Reference(target_folder)
        self.target_folder = target_folder
        self.config = {"model": str(folder)}

    def states_before(self, rows, **options):
        """The target's output for all positions but the last, which it has not seen."""
        return self.target.forward(rows[:-1], output_hidden_states=True, **options)


class DraftModel(_Drafter):
    """It is narrower than the target, and has a window and a scaled embedding."""

    def __init__(self, target_folder, folder):
        super().__init__(target_folder, folder)
        config = tiny.CONFIGS["gemma2"]()
        config.hidden_size = 32
        randomised(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
        self.own = Reference(folder)
        self.row_map = np.linalg.lstsq(self.target.embed(range(VOCAB)), self.own.embed(range(VOCAB)))[0]

    def logits(self, rows, ids, drafts):
        own_rows = np.where(ids[:, None] >= 0, self.own.embed(ids.clip(0)), rows @ self.row_map)
        return self.own.logits(self.own.rows(own_rows, drafts[:-1]))[-len(drafts) :]


class Mtp(_Drafter):
    """`folder` gets a copy of the target, with a head in its files."""

    def __init__(self, target_folder, folder):
        super().__init__(target_folder, folder)
        shutil.copytree(target_folder, folder, dirs_exist_ok=True)
        self.target_folder = folder
        self.config = {"method": "mtp"}
        config = json.loads((folder / "config.json").read_text())
        own_keys, tensors = self.make_head(self.target.model)
        _save(folder, config | own_keys, safetensors.torch.load_file(folder / "model.safetensors") | tensors)

    def make_head(self, model):
        model = copy.deepcopy(model)
        model.config.num_mtp_layers = 1
        if getattr(model.config, "layer_types", None):
            model.config.mtp_layer_types = ["full_attention"]
        self.head = MtpModel(model, 1).eval()
        randomised(self.head.layers)
        tensors = self.head.layers[0].state_dict()
        if model.config.model_type in ("glm4_moe", "deepseek_v3"):
            names = [("^mtp_block.", ""), ("^post_norm", "shared_head.norm"), ("^", "model.layers.3.")]
            return {}, _renamed(tensors, names)
        names = [("^mtp_block", "layers.0"), ("^enorm", "pre_fc_norm_embedding"), ("^hnorm", "pre_fc_norm_hidden")]
        names += [("^eh_proj", "fc"), ("^post_norm", "norm"), ("^", "mtp.")]
        return {"mtp_num_hidden_layers": 1}, _renamed(tensors, names)

    def run_head(self, rows, states):
        return self.head.forward_layer(0, states, torch.arange(rows.shape[1])[None], None, inputs_embeds=rows)

    def logits(self, rows, ids, drafts):
        states = self.states_before(rows).hidden_states[-1]
        for depth in range(len(drafts)):
            shifted = torch.tensor(self.target.rows(rows[1:], drafts[:depth]))[None]
            states = torch.cat([states, self.run_head(shifted, states)[:, -1:]], 1)
        return self.target.model.lm_head(states[0, -len(drafts) :])


class NemotronMtp(Mtp):
    """transformers has no class for this head, so its two layers are a model of their own."""

    def make_head(self, model):
        config = copy.deepcopy(model.config)
        config.layers_block_type = ["full_attention", "moe"]
        self.body = randomised(transformers.AutoModel.from_config(config, attn_implementation="eager")).eval()
        norms = {name: torch.nn.RMSNorm(HIDDEN, config.layer_norm_epsilon) for name in ("enorm", "hnorm")}
        self.join = randomised(
            torch.nn.ModuleDict(norms | {"eh_proj": torch.nn.Linear(2 * HIDDEN, HIDDEN, bias=False)})
        )
        tensors = _renamed(self.body.state_dict(), [("^norm_f", "layers.1.final_layernorm"), ("^", "mtp.")])
        return {"num_nextn_predict_layers": 1}, tensors | self.join.state_dict(prefix="mtp.layers.0.")

    def run_head(self, rows, states):
        joined = self.join.eh_proj(torch.cat([self.join.enorm(rows), self.join.hnorm(states)], 2))
        return self.body(inputs_embeds=joined, use_cache=False).last_hidden_state


class Eagle3(_Drafter):
    """This has the authors' layout: a smaller vocabulary, and no embedding."""

    taps = (2, 1, 0)  # These are the default ones of a model of three layers.
    norms_residual = False
    has_more_norms = False

    def __init__(self, target_folder, folder):
        super().__init__(target_folder, folder)
        config = transformers.LlamaConfig(**SHAPE | {"num_hidden_layers": 1}, attn_implementation="eager")
        layer = modeling_llama.LlamaDecoderLayer(config, 0)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(layer.self_attn, name).out_features
            setattr(layer.self_attn, name, torch.nn.Linear(2 * HIDDEN, outputs, bias=False))

        def norm():
            return modeling_llama.LlamaRMSNorm(HIDDEN, config.rms_norm_eps)

        layer.hidden_norm = norm()
        modules = {"midlayer": layer, "norm": norm(), "fc": torch.nn.Linear(3 * HIDDEN, HIDDEN, bias=False)}
        modules |= {"lm_head": torch.nn.Linear(HIDDEN, _DRAFT_VOCAB, bias=False)}
        modules |= {
            "embed_tokens": torch.nn.Embedding(VOCAB, HIDDEN),
            "fc_norm": torch.nn.ModuleList([norm() for _ in "abc"]),
        }
        self.head = randomised(torch.nn.ModuleDict(modules))
        self.rope = modeling_llama.LlamaRotaryEmbedding(config)
        self.ids = torch.cat([torch.arange(10), torch.arange(VOCAB - _DRAFT_VOCAB + 10, VOCAB)])
        self.save(
            folder, config.to_diff_dict(), self.head.state_dict() | {"d2t": self.ids - torch.arange(_DRAFT_VOCAB)}
        )

    def save(self, folder, of_layer, tensors):
        own = {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": _DRAFT_VOCAB}
        _save(folder, of_layer | own, {name: one for name, one in tensors.items() if "embed_tokens" not in name})

    def embed(self, rows, ids):
        return torch.tensor(rows)

    def logits(self, rows, ids, drafts):
        head = self.head
        layer = head.midlayer
        taps = [self.states_before(rows).hidden_states[index] for index in self.taps]
        if self.has_more_norms:
            taps = [norm(tap) for norm, tap in zip(head.fc_norm, taps, strict=True)]
        states = head.fc(torch.cat(taps, 2))
        found = []
        for depth in range(len(drafts)):
            shifted = self.embed(self.target.rows(rows[1:], drafts[:depth]), np.array([*ids[1:], *drafts[:depth]]))[
                None
            ]
            count = shifted.shape[1]
            normed = layer.hidden_norm(states)
            both = torch.cat([layer.input_layernorm(shifted), normed], 2)
            mask = torch.full((count, count), -torch.inf).triu(1)
            attended, _ = layer.self_attn(both, self.rope(both, torch.arange(count)[None]), mask[None, None])
            x = (normed if self.norms_residual else states) + attended
            x = (x + layer.mlp(layer.post_attention_layernorm(x)))[:, -1:]
            found.append(head.lm_head(head.norm(x))[0])
            states = torch.cat([states, head.norm(x) if self.has_more_norms else x], 1)
        return _in_vocabulary(torch.cat(found), self.ids)


class SpeculatorsEagle3(Eagle3):
    """This has an embedding of its own, chosen layers, and the optional norms."""

    taps = (0, 2, 1)
    norms_residual = True
    has_more_norms = True

    def save(self, folder, of_layer, tensors):
        config = {"speculators_model_type": "eagle3", "transformer_layer_config": of_layer, "fc_norm": True}
        config |= {"draft_vocab_size": _DRAFT_VOCAB, "eagle_aux_hidden_state_layer_ids": self.taps, "norm_output": True}
        config |= {"speculators_config": {"proposal_methods": [{"speculative_tokens": 3}]}, "target_hidden_size": None}
        _save(folder, config, _renamed(tensors, [("^midlayer", "layers.0")]))

    def embed(self, rows, ids):
        ids = torch.tensor(ids)
        return torch.where(ids[:, None] >= 0, self.head.embed_tokens(ids.clip(0)), torch.tensor(rows))


class DFlash(_Drafter):
    """transformers has the same flow under another name. Its first layer slides, and so is causal."""

    block_size = 5
    window = 9
    mask_id = 290
    taps = (0, 1)

    def __init__(self, target_folder, folder):
        super().__init__(target_folder, folder)
        shared = SHAPE | {"num_hidden_layers": 3, "head_dim": 16, "rms_norm_eps": 1e-5, "sliding_window": self.window}
        shared |= {"layer_types": ["sliding_attention", "full_attention", "full_attention"]}
        shared |= {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}}
        config = transformers.MuseGlimmerAssistantConfig(**shared, target_layer_ids=list(self.taps))
        self.head = randomised(transformers.AutoModel.from_config(config, attn_implementation="eager")).eval()
        tensors = _renamed(self.head.state_dict(), [("^encoder.output_norm_enc", "hidden_norm"), ("^encoder.", "")])
        self.save(folder, shared | {"model_type": "qwen3"}, tensors)

    def save(self, folder, of_layers, tensors):
        own = {"target_layer_ids": self.taps, "mask_token_id": self.mask_id}
        config = {"architectures": ["DFlashDraftModel"], "block_size": self.block_size, "dflash_config": own}
        _save(folder, of_layers | config, tensors)

    def logits(self, rows, ids, drafts):
        states = self.states_before(rows).hidden_states
        context = torch.cat([states[layer + 1] for layer in self.taps], 2)
        block = torch.tensor(self.target.rows(rows[-1:], [self.mask_id] * (self.block_size - 1)))[None]
        keys = torch.arange(len(rows) - 1 + self.block_size)
        distance = keys[-self.block_size :, None] - keys
        sliding = torch.where((distance >= 0) & (distance < self.window), 0, -torch.inf)[None, None]
        masks = {"full_attention": torch.zeros_like(sliding), "sliding_attention": sliding}
        hidden = self.head(block, context, masks, use_cache=False).last_hidden_state
        return self.target.model.lm_head(hidden[0, 1 : 1 + len(drafts)])


class SpeculatorsDFlash(DFlash):
    def save(self, folder, of_layers, tensors):
        config = {"speculators_model_type": "dflash", "transformer_layer_config": of_layers}
        config |= {"aux_hidden_state_layer_ids": [layer + 1 for layer in self.taps]}
        _save(folder, config | {"block_size": self.block_size, "mask_token_id": self.mask_id}, tensors)


class Gemma4Assistant(_Drafter):
    is_ordered = False

    def __init__(self, target_folder, folder):
        super().__init__(target_folder, folder)
        own = {"hidden_size": 24, "num_hidden_layers": 3, "num_kv_shared_layers": 3, "use_double_wide_mlp": False}
        own |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "enable_moe_block": False}
        own |= {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"]}
        of_target = {name: SHAPE[name] for name in ("vocab_size", "intermediate_size", "num_attention_heads")}
        of_target |= {"num_key_value_heads": 2, "head_dim": 16, "global_head_dim": 32, "sliding_window": 7}
        if self.target.model.config.attention_k_eq_v:
            of_target |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        config = transformers.Gemma4AssistantConfig(
            text_config=transformers.Gemma4TextConfig(**of_target | own),
            backbone_hidden_size=HIDDEN,
            use_ordered_embeddings=self.is_ordered,
            num_centroids=10,
            centroid_intermediate_top_k=6,
        )
        self.head = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        randomised(self.head).eval()
        if self.is_ordered:
            self.head.masked_embedding.token_ordering = torch.randperm(VOCAB)
        self.head.save_pretrained(folder)
        self.config["method"] = "mtp"

    def logits(self, rows, ids, drafts):
        output = self.states_before(rows, return_shared_kv_states=True)
        # A query sees the keys that a token at its position would, apart from its own.
        shared = dict(output.shared_kv_states)
        shared["sliding_attention"] = tuple(half[:, :, -6:] for half in shared["sliding_attention"])
        state = output.hidden_states[-1][:, -1:]
        found = []
        for row in self.target.rows(rows[-1:], drafts[:-1]):
            joined = torch.cat([torch.tensor(row)[None, None], state], 2)
            result = self.head(
                inputs_embeds=joined, position_ids=torch.tensor([[len(rows) - 1]]), shared_kv_states=shared
            )
            state = result.last_hidden_state
            found.append(result.logits[0, 0])
        logits = torch.stack(found)
        # transformers gives the tokens of the other clusters the lowest logit less 1.
        return logits.where(logits > logits.amin(1, keepdim=True), -torch.inf) if self.is_ordered else logits


class OrderedGemma4Assistant(Gemma4Assistant):
    is_ordered = True
