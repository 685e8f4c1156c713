"""Real models, as users run them."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import openai
import pytest
import torch
import transformers
from PIL import Image

from benchmarks.quantize import write_quantized
from intarsia import LLM
from intarsia.ops import host
from tests.support import tiny_audio, video_files
from tests.support.buckets import one_bucket
from tests.support.docs import snippets
from tests.support.payloads import encoded
from tests.support.reference import FEW_BUCKETS, REAL_MODEL, TOLERANCE, Reference, assert_greedy, first_logprobs, greedy
from tests.support.serving import read_metrics, serve_in_process
from tests.support.tiny_video import VideoReference
from tests.support.tiny_vision import VisionReference
from tests.support.video_processors import chat_inputs

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.usefixtures("fully_optimised")]


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(REAL_MODEL)


@pytest.fixture(scope="module")
def exact():
    return Reference(REAL_MODEL)


@pytest.fixture(scope="module")
def narrow():
    return Reference(REAL_MODEL, "bfloat16")


def test_the_readmes_example_in_a_new_process_with_no_model_and_no_program_cached(tokenizer, exact, tmp_path):
    example = snippets("README.md")[0]
    (tmp_path / "example.py").write_text(example)
    hub = tmp_path / "huggingface/hub"
    # HF_HUB_CACHE too, since it would win over HF_HOME if the user has set it.
    caches = {"HF_HOME": hub.parent, "HF_HUB_CACHE": hub, "INTARSIA_CACHE_DIR": tmp_path / "intarsia"}
    run = subprocess.run(
        [sys.executable, "example.py"], cwd=tmp_path, env=os.environ | caches, capture_output=True, text=True
    )
    assert run.returncode == 0 and "Traceback" not in run.stderr, run.stderr
    assert list(hub.rglob("model.safetensors")) and list((tmp_path / "intarsia").glob("backbone_*"))

    from_text, from_rows = ast.literal_eval(run.stdout)
    prompt = exact.embed(tokenizer.encode("The capital of France is"))
    assert from_text == tokenizer.decode(exact.generate(prompt, 16))
    assert "Paris" in from_text
    # The example's rows have no seed, so any text may follow them. `generate` logs a request that fails.
    assert isinstance(from_rows, str) and "Prompt 1:" not in run.stderr


def test_the_openai_client_gets_the_same_tokens_from_rows_as_from_text(tokenizer, exact, narrow, tmp_path):
    text = "The capital of France is"
    rows = narrow.model.get_input_embeddings()(tokenizer(text, return_tensors="pt").input_ids)[0]
    with serve_in_process([sys.executable, "-m", "intarsia", "serve", REAL_MODEL], tmp_path / "log") as url:
        client, ready = openai.OpenAI(base_url=f"{url}/v1", api_key="none"), read_metrics(url)

        def complete(prompt=None, **extra):
            return client.completions.create(model=REAL_MODEL, prompt=prompt, temperature=0, extra_body=extra)

        from_text, from_rows = complete(text), complete(prompt_embeds=encoded(rows))
        rows[3] = narrow.model.get_input_embeddings().weight[tokenizer.encode(" Japan")[0]]
        from_changed = complete(prompt_embeds=encoded(rows))
        assert read_metrics(url)["intarsia:compilations_total"] == ready["intarsia:compilations_total"]
    expected = tokenizer.decode(exact.generate(exact.embed(tokenizer.encode(text)), 16))
    assert from_rows.choices[0].text == from_text.choices[0].text == expected
    assert from_rows.usage.completion_tokens == 16
    assert "Tokyo" in from_changed.choices[0].text


@pytest.mark.parametrize("shards", [1, 3])
def test_float32_gives_transformers_output(tokenizer, exact, shards):
    ids = tokenizer.encode("A long time ago, in a small town by the sea, there lived an old fisherman and his three")
    parts = [ids[:5], exact.embed(ids[5:19]), ids[19:]]
    changed = [parts[0], np.concatenate([exact.random_rows(1), parts[1][1:]]), parts[2]]
    with one_bucket():
        llm = LLM(REAL_MODEL, dtype="float32", tensor_parallel_size=shards, **FEW_BUCKETS)
    outputs = llm.generate([{"prompt_parts": p} for p in (parts, changed)], greedy(16))
    exact.assert_same(outputs[0], exact.rows(*parts), count=16)
    exact.assert_same(outputs[1], exact.rows(*changed), count=16)
    assert np.abs(first_logprobs(outputs[0]) - first_logprobs(outputs[1])).max() > 2 * TOLERANCE


def test_a_copy_that_compressed_tensors_has_quantized(tokenizer, tmp_path):
    write_quantized(REAL_MODEL, "int4", tmp_path)
    reference = Reference(tmp_path)
    ids = tokenizer.encode("The capital of France is")
    with one_bucket():
        llm = LLM(str(tmp_path), dtype="float32", **FEW_BUCKETS)
    [output] = llm.generate(ids, greedy(16))
    reference.assert_same(output, reference.embed(ids), count=16)
    assert [scheme.name for scheme in llm._service.model.schemes] == ["int4"]


def test_gpt2_from_ids_from_rows_and_with_latent_steps():
    name = "openai-community/gpt2"
    reference = Reference(name)
    ids = transformers.AutoTokenizer.from_pretrained(name).encode("The Eiffel Tower stands in the city of")
    rows = reference.embed(ids)
    changed = np.concatenate([rows[:3], reference.random_rows(2), rows[5:]])
    with one_bucket():
        llm = LLM(name, dtype="float32", **FEW_BUCKETS)
    outputs = llm.generate([ids, {"prompt_embeds": rows}, {"prompt_embeds": changed}], greedy(16))
    for output, fed in zip(outputs, [rows, rows, changed], strict=True):
        reference.assert_same(output, fed, count=16)
    assert np.abs(first_logprobs(outputs[1]) - first_logprobs(outputs[2])).max() > 2 * TOLERANCE
    [latent] = llm.generate(ids, greedy(4, latent_steps=3))
    reference.assert_same(latent, reference.with_latent_steps(rows, 3), count=4)


@pytest.mark.parametrize("dtype", ["mixed", "auto"])
def test_sixteen_bits_have_a_fraction_of_the_error_of_transformers_bfloat16(tokenizer, exact, narrow, dtype):
    ids = tokenizer.encode(" ".join((Path(__file__).parents[1] / "LICENSE").read_text().split()))[:200]
    rows = exact.embed(ids)
    expected, theirs = (model.logprobs(rows)[np.arange(199), ids[1:]] for model in (exact, narrow))
    with one_bucket(), LLM(REAL_MODEL, dtype=dtype, **FEW_BUCKETS) as llm:
        [output] = llm.generate({"prompt_embeds": rows, "prompt_token_ids": ids}, greedy(1, prompt_logprobs=1))
    ours = [found[token].logprob for token, found in zip(ids[1:], output.prompt_logprobs[1:], strict=True)]
    share = np.abs(ours - expected).mean() / np.abs(theirs - expected).mean()
    rounds_inputs = dtype == "auto" and "avx512_bf16" in host.processor()  # for speed, as docs/cpu.md says
    assert share < (1 / 3 if rounds_inputs else 1 / 4)


def test_smolvlm_from_a_photo_and_from_its_rows():
    name, photo = "HuggingFaceTB/SmolVLM-256M-Instruct", Image.open(Path(__file__).parents[1] / "examples/cat.jpg")
    with one_bucket():
        llm = LLM(name, dtype="float32", **FEW_BUCKETS)
    reference = VisionReference(name)
    text = "<|im_start|>User:<image>What animal is this?<end_of_utterance>\nAssistant:"

    def ask(image, **options):
        messages = [{"role": "user", "content": [image, "What animal is this?"]}]
        return llm.chat(messages, greedy(6), mm_processor_kwargs=options)[0]

    whole = ask(photo, do_image_splitting=False)
    reference.assert_same(whole, text, [photo], count=6, do_image_splitting=False)
    assert "cat" in whole.outputs[0].text.lower()
    [rows] = llm.encode_images(photo, mm_processor_kwargs={"do_image_splitting": False})
    assert ask({"type": "image_embeds", "image_embeds": encoded(rows.rows)}).outputs[0].text == whole.outputs[0].text
    strip, two_tiles = photo.crop((0, 50, 451, 250)), {"size": {"longest_edge": 1024}}
    reference.assert_same(ask(strip, **two_tiles), text, [strip], count=6, **two_tiles)


def test_smolvlm2_from_a_video_file(tmp_path):
    name, photo = (
        "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
        Image.open(Path(__file__).parents[1] / "examples/cat.jpg"),
    )
    clip = tmp_path / "clip.mp4"
    clip.write_bytes(video_files.write([np.asarray(photo)[:, left : left + 400] for left in range(0, 48, 2)], fps=12))
    with one_bucket():
        llm = LLM(name, dtype="float32", **FEW_BUCKETS)

    def chat_about(video):
        return [
            {"role": "user", "content": [{"type": "video", "video": video}, {"type": "text", "text": "What animal?"}]}
        ]

    [output] = llm.chat(chat_about(clip), greedy(6))
    inputs = {key: torch.tensor(value) for key, value in chat_inputs(name, chat_about(str(clip))).items()}
    assert output.prompt_token_ids == inputs["input_ids"][0].tolist() and inputs["pixel_values"].shape[1] == 2
    [choice] = output.outputs
    assert_greedy(choice, VideoReference(name).logprobs(inputs, choice.token_ids[:-1])[-6:])
    assert "cat" in choice.text.lower()


def test_whispers_encoder_and_smollm2_as_an_ultravox(tmp_path):
    name = "openai/whisper-tiny"
    options = {"text_model_id": REAL_MODEL, "audio_model_id": name, "hidden_size": 256, "projector_ln_mid": True}
    folder = tiny_audio.save_projector(tmp_path, transformers.AutoConfig.from_pretrained(name), 576, options)
    reference = tiny_audio.Ultravox(folder)
    with one_bucket():
        llm = LLM(folder, dtype="float32", **FEW_BUCKETS)

    # On a whole window, transformers' own forward is the reference.
    whole = tiny_audio.clip(30)
    features = reference.extractor(whole, sampling_rate=tiny_audio.RATE, return_tensors="pt").input_features
    expected = reference.projector(reference.whisper(features).last_hidden_state[0]).detach()
    np.testing.assert_allclose(llm.encode_audio(whole)[0], expected, 0, TOLERANCE)

    text, short = "<|im_start|>user\n<|audio|><|im_end|>\n", tiny_audio.clip(3.217)
    [output] = llm.generate({"prompt": text, "multi_modal_data": {"audio": tiny_audio.as_file(short)}}, greedy(4))
    tiny_audio.assert_same(reference, output, text, [short])
