"""Tiny random vision-language models, and what transformers makes of their prompts."""

import json
import re

import numpy as np
import safetensors.torch
import torch
import transformers
from PIL import Image

from tests.support import tiny
from tests.support.reference import assert_complete, assert_greedy

_SPECIALS = ["<image>", "<fake_token_around_image>", "<global-img>", "<start>", "<end>", "<end_of_utterance>"]
_MISTRAL_SPECIALS = ["[IMG]", "[IMG_BREAK]", "[IMG_END]"]
IMAGE, START, END = 258, 261, 262
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for p in m.content %}{{ 'IMAGE' if p.type == 'image' else p.text }}"
    "{% endfor %}{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
_TOWER = {"hidden_size": 40, "intermediate_size": 56, "num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 4}
_PINPOINTS = [[16, 32], [32, 16], [32, 32], [48, 16], [16, 48]]
_QWENS = ("qwen", "qwen2-vl", "qwen3-vl", "qwen3-vl-moe", "qwen3.5", "qwen3.5-moe")
PLACEHOLDERS = {"gemma3": "<start>", "mistral3": "[IMG]"} | dict.fromkeys(_QWENS, "<start><image><end>")
_QWEN_IDS = {"image_token_id": IMAGE, "vision_start_token_id": START, "vision_end_token_id": END}
_QWEN_TOWER = {"depth": 3, "hidden_size": 32, "intermediate_size": 56, "num_heads": 2, "patch_size": 4}
_QWEN_TOWER |= {"out_hidden_size": tiny.HIDDEN}
_GEMMA4_IDS = {"image_token_id": IMAGE, "boi_token_id": START, "eoi_token_id": END}


def _text(family, **changes):
    return tiny.CONFIGS[family]().to_dict() | {"max_position_embeddings": 8192} | changes


def _clip(size, **more):
    return {"size": {"shortest_edge": size}, "crop_size": {"height": size, "width": size}, **more}


def _llava(size):
    tower = transformers.CLIPVisionConfig(**_TOWER, image_size=size)
    config = transformers.LlavaConfig(vision_config=tower, text_config=_text("llama"), image_token_index=IMAGE)
    return config, transformers.CLIPImageProcessorPil(**_clip(size))


def _qwen_processor():
    return transformers.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=64, max_pixels=64 * 200)


def _qwen2_text():
    rope = {"rope_theta": 50.0, "mrope_section": [1, 2, 3]}
    return tiny.SHAPE | {"max_position_embeddings": 8192, "rope_parameters": rope}


def _qwen2_vl():
    tower = {"depth": 3, "embed_dim": 32, "mlp_ratio": 3, "num_heads": 2, "patch_size": 4, "hidden_size": tiny.HIDDEN}
    tower["rope_parameters"] = {"rope_theta": 30.0}
    return transformers.Qwen2VLConfig(vision_config=tower, text_config=_qwen2_text(), **_QWEN_IDS), _qwen_processor()


def _qwen3(kind, text, **tower):
    tower |= _QWEN_TOWER | {"num_position_embeddings": 25}
    return kind(vision_config=tower, text_config=text, **_QWEN_IDS), _qwen_processor()


def _qwen3_vl_text(**more):
    rope = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [4, 3, 1]}
    return tiny.SHAPE | {"max_position_embeddings": 8192, "head_dim": 16, "rope_parameters": rope} | more


def _gemma4_processor():
    return transformers.Gemma4ImageProcessorPil(patch_size=4, pooling_kernel_size=2, max_soft_tokens=70)


def _gemma4(text, **tower):
    tower |= _TOWER | {"num_key_value_heads": 1, "head_dim": 16, "pooling_kernel_size": 2}
    tower |= {"position_embedding_size": 300}
    return transformers.Gemma4Config(vision_config=tower, text_config=text, **_GEMMA4_IDS), _gemma4_processor()


def unified_text():
    heads = {"head_dim": 16, "global_head_dim": 32, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
    text = tiny.SHAPE | heads | {"pad_token_id": 0, "max_position_embeddings": 8192, "sliding_window": 7}
    text["layer_types"] = ["sliding_attention", "full_attention", "full_attention"]
    return text


def _gemma4_unified():
    text = unified_text()
    sizes = {"patch_size": 4, "pooling_kernel_size": 2, "mm_embed_dim": 40, "output_proj_dims": 40}
    return transformers.Gemma4UnifiedConfig(text_config=text, vision_config=sizes, **_GEMMA4_IDS), _gemma4_processor()


def _mistral3():
    tower = _TOWER | {"image_size": 80, "hidden_act": "silu", "rope_parameters": {"rope_theta": 30.0}}
    config = transformers.Mistral3Config(
        vision_config=tower,
        text_config=_text("ministral3", rms_norm_eps=0.1),
        image_token_index=IMAGE,
        vision_feature_layer=-2,
        projector_hidden_act="relu",
        multimodal_projector_bias=True,
        tie_word_embeddings=False,
    )
    return config, transformers.PixtralImageProcessorPil(size={"longest_edge": 76}, patch_size=4)


# The config and the image processor.
FAMILIES = {
    "llava": lambda: _llava(16),
    "llava-576": lambda: _llava(96),
    "llava-next": lambda: (
        transformers.LlavaNextConfig(
            vision_config=transformers.CLIPVisionConfig(**_TOWER, image_size=16),
            text_config=_text("mistral", sliding_window=None),
            image_token_index=IMAGE,
            image_grid_pinpoints=_PINPOINTS,
        ),
        transformers.LlavaNextImageProcessorPil(**_clip(16, image_grid_pinpoints=_PINPOINTS)),
    ),
    "idefics3": lambda: (
        transformers.Idefics3Config(
            vision_config=_TOWER | {"image_size": 16},
            text_config=_text("llama"),
            image_token_id=IMAGE,
            scale_factor=2,
            pad_token_id=None,
        ),
        transformers.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 16}),
    ),
    "gemma3": lambda: (
        transformers.Gemma3Config(
            vision_config=transformers.SiglipVisionConfig(**_TOWER, image_size=24, vision_use_head=False),
            text_config=_text("gemma3"),
            mm_tokens_per_image=9,
            image_token_index=IMAGE,
            boi_token_index=START,
            eoi_token_index=END,
        ),
        transformers.Gemma3ImageProcessorPil(size={"height": 24, "width": 24}),
    ),
    "qwen": lambda: (
        transformers.Qwen2_5_VLConfig(
            vision_config=_QWEN_TOWER | {"window_size": 24, "fullatt_block_indexes": [1]},
            text_config=_qwen2_text(),
            **_QWEN_IDS,
        ),
        _qwen_processor(),
    ),
    "qwen2-vl": _qwen2_vl,
    # Its deepstack reaches the tower's last layer, and the language model's.
    "qwen3-vl": lambda: _qwen3(transformers.Qwen3VLConfig, _qwen3_vl_text(), deepstack_visual_indexes=[1, 0, 2]),
    "qwen3-vl-moe": lambda: _qwen3(
        transformers.Qwen3VLMoeConfig,
        _qwen3_vl_text(num_experts=6, num_experts_per_tok=2, moe_intermediate_size=20),
        deepstack_visual_indexes=[1],
    ),
    "qwen3.5": lambda: _qwen3(transformers.Qwen3_5Config, _text("qwen3.5")),
    "qwen3.5-moe": lambda: _qwen3(transformers.Qwen3_5MoeConfig, _text("qwen3.5-moe")),
    # Like the small sizes, E2B and E4B.
    "gemma4": lambda: _gemma4(_text("gemma4-shared"), use_clipped_linears=True),
    # Like 26B and 31B.
    "gemma4-large": lambda: _gemma4(
        _text("gemma4-moe", use_bidirectional_attention="vision", pad_token_id=0), standardize=True
    ),
    "gemma4-unified": _gemma4_unified,
    "mistral3": _mistral3,
}


def picture(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def order_bounds(model):
    """Puts the random bounds of Gemma 4's clipped layers on either side of zero."""
    for name, bound in model.named_buffers():
        if name.endswith(("_min", "_max")):
            bound.data = (bound.abs() + 1) * (1 if name.endswith("_max") else -1)


def save_model(family, folder):
    config, processor = FAMILIES[family]()
    torch.manual_seed(0)
    model = tiny.randomised(transformers.AutoModelForImageTextToText.from_config(config))
    order_bounds(model)
    model.lm_head.weight.data[IMAGE] = 0  # transformers could not be fed an answer that has this token
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    specials = _MISTRAL_SPECIALS if family == "mistral3" else _SPECIALS
    tiny.save_tokenizer(folder, specials, _TEMPLATE.replace("IMAGE", PLACEHOLDERS.get(family, "<image>")))
    return folder


def rename_weights(folder, style):
    """As the hub's older checkpoints have them, or as transformers 5's modules do."""
    weights = transformers.AutoModelForImageTextToText.from_pretrained(folder).state_dict()
    renamings = []
    if style == "hub" and json.loads((folder / "config.json").read_text())["model_type"] in ("qwen2_vl", "qwen2_5_vl"):
        renamings = [(r"^model\.visual", "visual"), (r"^model\.language_model", "model")]
    elif style == "hub" and any("vision_tower" in name for name in weights):
        renamings = [
            (r"^model\.vision_tower\.(vision_model\.)?", "vision_tower.vision_model."),
            (r"^model\.language_model", "language_model.model"),
            (r"^lm_head", "language_model.lm_head"),
            (r"^model\.", ""),
        ]
    for pattern, name in renamings:
        weights = {re.sub(pattern, name, key): value for key, value in weights.items()}
    safetensors.torch.save_file({key: value.clone() for key, value in weights.items()}, folder / "model.safetensors")


def _joined_patches(patches, positions):
    """What the unified model's processor makes of them: squares of 8 pixels with their x and y, padded as before."""
    width, height = (positions.max(0).values + 1).tolist()
    picture = patches[: height * width].reshape(height, width, 4, 4, 3).transpose(1, 2).reshape(4 * height, -1, 3)
    places = [(x, y) for y in range(height // 2) for x in range(width // 2)]
    squares = torch.stack([picture[8 * y : 8 * y + 8, 8 * x : 8 * x + 8].flatten() for x, y in places])
    padding = (0, 0, 0, len(patches) // 4 - len(places))
    return torch.nn.functional.pad(squares, padding), torch.nn.functional.pad(torch.tensor(places), padding, value=-1)


class VisionReference:
    def __init__(self, folder):
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype="float32")
        self.model.requires_grad_(False)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.images = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
        self.kind = self.model.config.model_type

    def inputs(self, text, images, **options):
        # These processors cannot be made without torchvision.
        if self.kind.startswith("gemma4"):
            return self._gemma4_inputs(text, images, **options)
        if self.kind == "mistral3":
            return self._mistral3_inputs(text, images, **options)
        if self.kind.startswith("qwen"):
            pixels = self.images(images, return_tensors="pt")
            counts = iter(pixels["image_grid_thw"].prod(1) // 4)
            ids = self.tokenizer(re.sub("<image>", lambda _: "<image>" * int(next(counts)), text), return_tensors="pt")
            return {"input_ids": ids["input_ids"], **pixels}
        inputs = self._processor()(text=text, images=[images], return_tensors="pt", **options)
        return {name: value for name, value in inputs.items() if "token_type" not in name and name != "attention_mask"}

    def forward(self, inputs, more=(), **options):
        ids = torch.cat([inputs["input_ids"], torch.tensor([more], dtype=torch.long)], 1)
        is_image = (ids == self.model.config.image_token_id).long()
        kinds = {"token_type_ids": is_image} if self.kind == "gemma3" else {}
        if self.kind.startswith(("qwen", "gemma4")):
            kinds = {"mm_token_type_ids": is_image}
        if self.kind == "gemma4_unified":
            # Left to itself, its forward lets an image see ahead in full layers too, unlike these masks and vLLM's.
            embeds = torch.zeros(*ids.shape, 1)
            kinds["attention_mask"] = self.model.create_masks_for_generate(
                self.model.config, embeds, None, None, None, **kinds
            )
        return self.model(**inputs | kinds | {"input_ids": ids}, **options)

    def logprobs(self, inputs, more=()):
        return self.forward(inputs, more).logits[0].log_softmax(-1).numpy()

    def assert_same(self, output, text, images, count=8, **options):
        """The same prompt ids, all `count` greedy tokens, and their logprobs within the tolerance."""
        inputs = self.inputs(text, images, **options)
        [choice] = output.outputs
        assert output.prompt_token_ids == inputs["input_ids"][0].tolist()
        assert_complete(choice, count)
        assert_greedy(choice, self.logprobs(inputs, choice.token_ids[:-1])[-count:])

    def _gemma4_inputs(self, text, images, **options):
        inputs = dict(self.images(images, return_tensors="pt", **options))
        counts = iter(inputs.pop("num_soft_tokens_per_image"))
        text = re.sub("<image>", lambda _: f"<start>{'<image>' * int(next(counts))}<end>", text)
        if self.kind == "gemma4_unified":
            pairs = [_joined_patches(*pair) for pair in zip(*inputs.values(), strict=True)]
            inputs = dict(zip(inputs, map(torch.stack, zip(*pairs, strict=True)), strict=True))
        return {"input_ids": self.tokenizer(text, return_tensors="pt")["input_ids"], **inputs}

    def _mistral3_inputs(self, text, images, **options):
        pixels = self.images(images, return_tensors="pt", patch_size=8, **options)
        sizes = (pixels["image_sizes"] // 8).tolist()
        expanded = iter("[IMG_BREAK]".join(["[IMG]" * width] * height) + "[IMG_END]" for height, width in sizes)
        text = re.sub(r"\[IMG\]", lambda _: next(expanded), text)
        return {"input_ids": self.tokenizer(text, return_tensors="pt")["input_ids"], **pixels}

    def _processor(self):
        config = self.model.config
        if self.kind == "idefics3":
            rows = (config.vision_config.image_size // config.vision_config.patch_size // config.scale_factor) ** 2
            return transformers.Idefics3Processor(self.images, self.tokenizer, image_seq_len=rows)
        if self.kind == "gemma3":
            names = {"image_token": "<image>", "boi_token": "<start>", "eoi_token": "<end>"}
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                self.tokenizer.name_or_path, extra_special_tokens=names
            )
            return transformers.Gemma3Processor(self.images, tokenizer, image_seq_length=config.mm_tokens_per_image)
        kind = transformers.LlavaProcessor if self.kind == "llava" else transformers.LlavaNextProcessor
        how = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        return kind(self.images, self.tokenizer, patch_size=4, **how)
