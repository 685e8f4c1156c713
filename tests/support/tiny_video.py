"""Tiny random models that take videos, and what transformers makes of their prompts."""

import json

import torch
import transformers

from tests.support import tiny, tiny_vision, video_processors
from tests.support.reference import assert_complete, assert_greedy

VIDEO = 264
_SPECIALS = [
    "<image>",
    "<fake_token_around_image>",
    "<global-img>",
    "<start>",
    "<end>",
    "<end_of_utterance>",
    "<|video|>",
]
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for p in m.content %}{{ {'image': 'IMAGE', 'video': 'VIDEO'}.get(p.type, "
    "p.text) }}{% endfor %}{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
_COLOURS = {"image_mean": [0.3, 0.5, 0.6], "image_std": [0.5, 0.4, 0.7]}
_QWEN2 = {"video_processor_type": "Qwen2VLVideoProcessor", "patch_size": 4, "min_pixels": 64, "max_pixels": 64 * 12}
_QWEN3 = {"video_processor_type": "Qwen3VLVideoProcessor", "patch_size": 4, **_COLOURS}
_QWEN3["size"] = {"shortest_edge": 256, "longest_edge": 64 * 90}
_GEMMA = {"video_processor_type": "Gemma4VideoProcessor", "patch_size": 4, "pooling_kernel_size": 2, "num_frames": 3}
_SMOL = {"video_processor_type": "SmolVLMVideoProcessor", "max_image_size": {"longest_edge": 16}, **_COLOURS}
_SMOL |= {
    "size": {"longest_edge": 40},
    "video_sampling": {"fps": 2, "max_frames": 5, "video_size": {"longest_edge": 9}},
}
# The config of each family's video processor.
PROCESSORS = {
    "smolvlm": _SMOL,
    "qwen2-vl": _QWEN2,
    "qwen": _QWEN2,
    "qwen3-vl": _QWEN3,
    "qwen3.5": _QWEN3,
    "gemma4": _GEMMA,
    "gemma4-large": _GEMMA,
    "gemma4-unified": _GEMMA | {"video_processor_type": "Gemma4UnifiedVideoProcessor"},
}


def placeholder(family):
    return {"smolvlm": "<video>"}.get(family, "<start><|video|><end>" if "qwen" in family else "<|video|>")


def _smolvlm():
    config = tiny_vision.FAMILIES["idefics3"]()[0].to_dict()
    del config["model_type"], config["vision_config"]["model_type"]
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    return transformers.SmolVLMConfig(**config), transformers.SmolVLMImageProcessorPil(**sizes)


def save_model(family, folder):
    config, images = _smolvlm() if family == "smolvlm" else tiny_vision.FAMILIES[family]()
    config.video_token_id = VIDEO
    if family == "qwen":
        config.vision_config.tokens_per_second = 7
    torch.manual_seed(0)
    model = tiny.randomised(transformers.AutoModelForImageTextToText.from_config(config))
    for name, bound in model.named_buffers():  # of Gemma 4's clipped layers
        if name.endswith(("_min", "_max")):
            bound.data = (bound.abs() + 1) * (1 if name.endswith("_max") else -1)
    model.lm_head.weight.data[[tiny_vision.IMAGE, VIDEO]] = 0  # transformers could not be fed an answer with these
    model.save_pretrained(folder)
    images.save_pretrained(folder)
    (folder / "video_preprocessor_config.json").write_text(json.dumps(PROCESSORS[family]))
    template = _TEMPLATE.replace("IMAGE", tiny_vision.PLACEHOLDERS.get(family, "<image>"))
    return tiny.save_tokenizer(folder, _SPECIALS, template.replace("VIDEO", placeholder(family)))


class VideoReference:
    def __init__(self, folder):
        self.folder = folder
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype="float32")
        self.model.requires_grad_(False)

    def inputs(self, text, videos, **options):
        arrays = video_processors.processed(self.folder, text, videos, **options)
        inputs = {name: torch.tensor(value) for name, value in arrays.items()}
        if "second_per_grid_ts" in inputs:
            inputs["second_per_grid_ts"] = inputs["second_per_grid_ts"].float()  # as with return_tensors="pt"
        return inputs

    def logprobs(self, inputs, more=(), **options):
        ids = torch.cat([inputs["input_ids"], torch.tensor([more], dtype=torch.long)], 1)
        inputs = inputs | {"input_ids": ids}
        if self.model.config.model_type != "smolvlm":
            inputs["mm_token_type_ids"] = (ids == tiny_vision.IMAGE) + 2 * (ids == VIDEO)
        if self.model.config.model_type == "gemma4_unified":  # `VisionReference.forward` says why
            kinds = {"mm_token_type_ids": inputs["mm_token_type_ids"]}
            embeds = torch.zeros(*ids.shape, 1)
            masks = self.model.create_masks_for_generate(self.model.config, embeds, None, None, None, **kinds)
            inputs["attention_mask"] = masks
        return self.model(**inputs, **options).logits[0].log_softmax(-1).numpy()

    def assert_same(self, output, text, videos, count=3, **options):
        """The same prompt ids, all `count` greedy tokens, and their logprobs within the tolerance."""
        inputs = self.inputs(text, videos, **options)
        [choice] = output.outputs
        assert output.prompt_token_ids == inputs["input_ids"][0].tolist()
        assert_complete(choice, count)
        assert_greedy(choice, self.logprobs(inputs, choice.token_ids[:-1])[-count:])
