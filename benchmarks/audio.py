"""Time to first token for a 10-second WAV file, beside transformers. Each time includes decoding and the spectrogram.

The model is an Ultravox of the real Whisper-tiny encoder and SmolLM2-135M, with a random projector.
"""

import io
import tempfile
import wave
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.first_token import compare
from intarsia import LLM, SamplingParams
from tests.support.tiny_audio import RATE, Ultravox, as_file, clip, save_projector

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AUDIO_MODEL = "openai/whisper-tiny"
SECONDS = 10
PROMPT = "<|im_start|>user\n<|audio|>\n{}<|im_end|>\n<|im_start|>assistant\n"
QUESTION = "What is said here?"


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        links = {"text_model_id": TEXT_MODEL, "audio_model_id": AUDIO_MODEL, "projector_ln_mid": True}
        whisper = transformers.AutoConfig.from_pretrained(AUDIO_MODEL)
        folder = save_projector(Path(name), whisper, 576, links | {"hidden_size": 1024})
        llm = LLM(folder)
        peers = {dtype: Ultravox(folder, dtype) for dtype in ("float32", "bfloat16")}

    def ours(question: str, file: bytes, keeps_prefix: bool = False) -> None:
        if not keeps_prefix:
            llm.reset_prefix_cache()
        prompt = {"prompt": PROMPT.format(question), "multi_modal_data": {"audio": file}}
        llm.generate(prompt, SamplingParams(temperature=0, max_tokens=1), use_tqdm=False)

    @torch.inference_mode()
    def theirs(model: Ultravox, file: bytes) -> None:
        with wave.open(io.BytesIO(file)) as reader:
            samples = np.frombuffer(reader.readframes(reader.getnframes()), np.int16) / np.float32(2**15)
        _, rows = model.embeds(PROMPT.format(QUESTION), [samples])
        model.language_model(inputs_embeds=rows[None], logits_to_keep=1).logits.argmax()

    compare(
        first=partial(ours, QUESTION),
        repeats={
            "the same prompt": partial(ours, QUESTION, keeps_prefix=True),
            "another question": partial(ours, "Who is speaking?", keeps_prefix=True),
            "no prefix hit": partial(ours, QUESTION),
        },
        peers={f"transformers {dtype}": partial(theirs, model) for dtype, model in peers.items()},
        make_input=lambda turn: as_file(clip(SECONDS, turn), codec="pcm_s16le", rate=RATE),
    )


if __name__ == "__main__":
    main()
