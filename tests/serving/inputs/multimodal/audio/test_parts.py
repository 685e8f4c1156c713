"""Checks the parts, the caches and the limits of audio in prompts and chats."""

import base64

import numpy as np
import pytest
import torch

from intarsia import InputError, LoRARequest
from intarsia.client import encode_rows
from tests.support.reference import assert_complete, greedy
from tests.support.tiny import HIDDEN
from tests.support.tiny_audio import PLACEHOLDERS, RATE, Ultravox, as_file, assert_same, clip

CLIP = clip(1.5)
FILE = base64.b64encode(as_file(CLIP)).decode()
ROWS = np.zeros((5, HIDDEN), np.float32)


def prompt_of(audio, text="<|audio|>?", **more):
    return {"prompt": text, "multi_modal_data": {"audio": audio}, **more}


def chat_of(part, text="What?"):
    return [{"role": "user", "content": [{"type": "text", "text": text}, part]}]


def encoder_calls(llm):
    return llm._service.statistics()["encoder_calls"]


@pytest.mark.parametrize(
    ("family", "rendered"),
    [
        # As in vLLM, a template that knows no audio gets the placeholder before the text.
        ("ultravox", "<s>user:<|audio|>\nWhat?</s><s>"),
        ("qwen2-audio", f"user: What?{PLACEHOLDERS['qwen2-audio']}\nassistant:"),
    ],
)
def test_every_part_gives_the_same_chat(audio_of, family, rendered):
    llm, reference = audio_of(family)
    [rows] = llm.encode_audio(CLIP)
    parts = [
        {"type": "input_audio", "input_audio": {"data": FILE, "format": "wav"}},
        {"type": "input_audio", "input_audio": (CLIP, RATE)},
        {"audio_url": {"url": f"data:audio/wav;base64,{FILE}"}},
        {"type": "audio", "audio": CLIP},
        {"type": "audio", "url": f"data:audio/wav;base64,{FILE}"},
        {"type": "audio_embeds", "audio_embeds": encode_rows(rows)},
        {"type": "audio_embeds", "audio_embeds": {"audio_embeds": torch.tensor(rows)}},
    ]
    tokenization = {"add_special_tokens": family != "ultravox"}  # The reference's tokenizer adds a BOS.
    for output in llm.chat([chat_of(part) for part in parts], greedy(4), tokenization_kwargs=tokenization):
        assert_same(reference, output, rendered, [CLIP])


def test_a_placeholder_that_is_several_tokens_is_found_among_ids(audio_of):
    llm, reference = audio_of("ultravox")
    ids = reference.tokenizer.encode("a<|<|audio|>b", add_special_tokens=False)
    [output] = llm.generate({"prompt_token_ids": ids, "multi_modal_data": {"audio": CLIP}}, greedy(4))
    assert_same(reference, output, "a<|<|audio|>b", [CLIP])


def test_a_typed_placeholder_places_the_clip_and_a_stray_one_is_text(audio_of):
    llm, reference = audio_of("ultravox")
    part = {"type": "input_audio", "input_audio": CLIP}
    placed, stray = llm.chat([chat_of(part, "Is <|audio|> a song?"), chat_of(part, "<|audio|>" * 2)], greedy(4))
    assert_same(reference, placed, "<s>user:Is <|audio|> a song?</s><s>", [CLIP])
    assert llm.get_tokenizer().decode(stray.prompt_token_ids[-21:]) == "\n<|audio|><|audio|></s><s>"


def test_a_clip_is_encoded_once_and_can_be_named_by_its_uuid(audio_of):
    llm, reference = audio_of("ultravox")
    samples = clip(4, seed=77)
    named = {"multi_modal_uuids": {"audio": "mine"}}
    before = encoder_calls(llm)
    llm.generate(prompt_of(samples, **named), greedy(1))
    assert encoder_calls(llm) == before + 2  # The clip has two windows.
    [output] = llm.generate(prompt_of(None, "Again: <|audio|>", **named), greedy(4))
    assert encoder_calls(llm) == before + 2
    assert_same(reference, output, "Again: <|audio|>", [samples])
    with pytest.raises(InputError, match="only a uuid, which is not held"):
        llm.generate(prompt_of(None, cache_salt="another", **named))
    llm.generate(prompt_of(samples, cache_salt="another"), greedy(1))
    assert encoder_calls(llm) == before + 4


def test_a_drawn_prompt_shows_its_audio(audio_of):
    strip = audio_of("ultravox")[0].draw(prompt_of(clip(0.5, seed=5), "a<|audio|>"))
    assert [stretch.label for stretch in strip.stretches] == ["a", "[4 audio rows]"]


@pytest.mark.parametrize(
    ("family", "prompt", "message"),
    [
        ("ultravox", prompt_of([CLIP, CLIP]), "2 audio clips, but the prompt has 1 placeholders"),
        ("ultravox", prompt_of(np.zeros((20, HIDDEN - 1))), rf"expected \(T, {HIDDEN}\)"),
        ("ultravox", prompt_of(ROWS * np.nan), "NaN"),
        ("ultravox", prompt_of(clip(70)), "maximum context length is 400"),
        ("ultravox", prompt_of(b"RIFF"), r"multi_modal_data\['audio'\]\[0\] is damaged"),
        ("ultravox", {"prompt": "a", "multi_modal_data": {"image": ROWS}}, "takes only text, rows and audio clips"),
        ("ultravox", {"prompt_parts": [{"type": "input_audio", "input_audio": {"data": "?"}}]}, "not valid base64"),
        ("ultravox", {"prompt_parts": [{"type": "input_audio"}]}, "is empty, and has no uuid"),
        ("ultravox", {"prompt_parts": [{"audio_url": "file:///a.wav"}]}, "needs allowed_local_media_path"),
        ("qwen2-audio", prompt_of(CLIP[:200], "<|AUDIO|>"), "too few to make one row"),
    ],
)
def test_what_cannot_be_served_is_refused(audio_of, family, prompt, message):
    with pytest.raises(InputError, match=message):
        audio_of(family)[0].generate(prompt)


def test_a_model_without_audio_says_so(llm):
    for call in (lambda: llm.generate(prompt_of(CLIP)), lambda: llm.chat(chat_of({"input_audio": CLIP}))):
        with pytest.raises(InputError, match="this model takes only text and rows"):
            call()
    with pytest.raises(InputError, match="takes no audio"):
        llm.encode_audio(CLIP)


def test_a_limit_of_zero_loads_no_tower(start, audio_folder_of):
    llm = start(audio_folder_of("ultravox"), limit_mm_per_prompt={"audio": 0}, max_model_len=400)
    assert not llm._service.model.towers
    assert_complete(llm.generate(prompt_of(ROWS), greedy(2))[0].outputs[0], 2)
    with pytest.raises(InputError, match="limit_mm_per_prompt is 0"):
        llm.generate(prompt_of(CLIP))


@pytest.mark.slow
def test_an_adapter_on_the_projector_under_preemption_and_a_small_encoder_cache(start, audio_folder_of, tmp_path):
    import peft

    folder = audio_folder_of("ultravox")
    plain, adapted = Ultravox(folder), Ultravox(folder)
    holder = torch.nn.ModuleDict({"multi_modal_projector": adapted.projector, "audio_tower": adapted.whisper})
    config = peft.LoraConfig(r=2, target_modules=["linear_1", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(holder, config).eval().save_pretrained(tmp_path)
    small = {"encoder_cache_bytes": 19 * HIDDEN * 4, "num_gpu_blocks_override": 24, "max_model_len": 90}
    llm = start(folder, enable_lora=True, **small)
    clips = [clip(5, seed) for seed in (1, 1, 2, 2)]
    loras = [None, LoRARequest("ears", 1, str(tmp_path))] * 2
    outputs = llm.generate([prompt_of(one) for one in clips], greedy(20), lora_request=loras)
    assert llm._service.statistics()["preemptions"]
    for output, samples, reference in zip(outputs, clips, [plain, adapted] * 2, strict=True):
        assert_same(reference, output, "<|audio|>?", [samples], count=20)


def test_encode_audio_and_prompts_share_the_encoder_cache(audio_of):
    llm, _ = audio_of("qwen2-audio")
    llm.reset_prefix_cache()
    before = encoder_calls(llm)
    [from_tower] = llm.encode_audio(CLIP)
    after_first = encoder_calls(llm)
    [from_cache] = llm.encode_audio(CLIP)
    [output] = llm.generate(prompt_of(CLIP, PLACEHOLDERS["qwen2-audio"]), greedy(1))
    assert before < after_first == encoder_calls(llm)
    assert_complete(output.outputs[0], 1)
    np.testing.assert_array_equal(from_cache, from_tower)
