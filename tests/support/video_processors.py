"""Runs transformers' video processors in a process of their own, the only one in which torchvision can be imported."""

import functools
import sys
import types
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

_TORCHVISION = Path(sys.prefix) / "torchvision"
_TOKENS = {"image_token": "<image>", "video_token": "<|video|>", "vision_start_token": "<start>"}
_TOKENS |= {"vision_end_token": "<end>", "boi_token": "<start>", "eoi_token": "<end>"}
_TOKENS |= {"audio_token": "<global-img>", "boa_token": "<global-img>", "eoa_token": "<global-img>"}


def use_torchvision():
    """Its transforms are plain Python. Its operators for detection are compiled for another torch, and left out."""
    assert _TORCHVISION.is_dir(), "`make test` installs torchvision beside the environment."
    sys.path.append(str(_TORCHVISION))
    sys.modules["torchvision._meta_registrations"] = types.ModuleType("_meta_registrations")
    from transformers import video_processing_utils, video_utils

    def fetch_with_pyav(self, paths, sample_indices_fn=None):
        if isinstance(paths, list):
            return list(zip(*(fetch_with_pyav(self, path, sample_indices_fn) for path in paths), strict=True))
        return video_utils.load_video(paths, backend="pyav", sample_indices_fn=sample_indices_fn)

    video_processing_utils.BaseVideoProcessor.fetch_videos = fetch_with_pyav  # in place of torchcodec


def processed(*arguments, **options):
    return _process().submit(_processed, *arguments, **options).result()


def chat_inputs(model, messages, **options):
    return _process().submit(_chat_inputs, model, messages, options).result()


def resized(frame, size, resample):
    return _process().submit(_resized, frame, size, resample).result()


def _resized(frame, size, resample):
    import torch
    from torchvision.transforms.v2 import functional

    return functional.resize(torch.tensor(frame).permute(2, 0, 1), size, int(resample)).permute(1, 2, 0).numpy()


@functools.cache
def _process():
    return ProcessPoolExecutor(1, get_context("spawn"), use_torchvision)


def _processed(folder, text, videos, images=None, **options):
    videos = [str(video) if isinstance(video, Path) else video for video in videos]
    inputs = _tiny_processor(str(folder))(text=text, videos=videos, images=images, return_tensors="np", **options)
    return _arrays(inputs)


def _chat_inputs(model, messages, options):
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(model)
    how = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "np"}
    return _arrays(processor.apply_chat_template(messages, **how, processor_kwargs=options))


def _arrays(inputs):
    import numpy as np

    return {
        name: np.asarray(value) for name, value in inputs.items() if name not in ("video_metadata", "attention_mask")
    }


@functools.cache
def _tiny_processor(folder):
    import transformers

    kind = transformers.AutoConfig.from_pretrained(folder).model_type
    images = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    videos = transformers.AutoVideoProcessor.from_pretrained(folder)
    tokens = {} if kind == "smolvlm" else _TOKENS
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=tokens, pad_token="</s>")
    if kind == "smolvlm":
        return transformers.SmolVLMProcessor(images, tokenizer, videos, image_seq_len=4)
    if kind == "gemma4":
        return transformers.Gemma4Processor(transformers.Gemma4AudioFeatureExtractor(), images, tokenizer, videos)
    if kind == "gemma4_unified":
        sound = transformers.Gemma4UnifiedAudioFeatureExtractor()
        return transformers.Gemma4UnifiedProcessor(sound, images, tokenizer, videos)
    by_kind = {"qwen2_vl": transformers.Qwen2VLProcessor, "qwen2_5_vl": transformers.Qwen2_5_VLProcessor}
    return by_kind.get(kind, transformers.Qwen3VLProcessor)(images, tokenizer, videos)
