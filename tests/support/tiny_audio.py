"""Tiny random models that hear, clips for them, and what transformers makes of their prompts."""

import io
import json
from types import SimpleNamespace

import av
import numpy as np
import safetensors.torch
import torch
import transformers
from transformers.models.whisper.modeling_whisper import WhisperEncoderLayer

from tests.support import tiny, tiny_vision
from tests.support.reference import assert_complete, assert_greedy

RATE = 16000
MEL_BINS = 20
AUDIO = 258
# A window of three seconds, so that short clips are cut too.
_WHISPER = {"num_mel_bins": MEL_BINS, "d_model": 24, "encoder_attention_heads": 2, "encoder_ffn_dim": 40}
_WHISPER |= {"encoder_layers": 2}
_DECODER = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8, "vocab_size": 8}
_NO_TOKENS = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0)
_SPECIALS = {
    "qwen2-audio": ["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"],
    "qwen3-asr": ["<|audio_pad|>", "<|audio_start|>", "<|audio_end|>", "<asr_text>", "<|im_start|>", "<|im_end|>"],
}
PLACEHOLDERS = {family: f"{start}{token}{end}" for family, (token, start, end, *_) in _SPECIALS.items()}
GEMMAS = ("gemma4", "gemma4-unified")
_GEMMA_TOKENS = {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
_GEMMA_IDS = {"audio_token_id": AUDIO, "boa_token_id": AUDIO + 1, "eoa_token_index": AUDIO + 2}
_CONFORMER = {
    "hidden_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "hidden_act": "gelu",
    "subsampling_conv_channels": [MEL_BINS, 6],
    "conv_kernel_size": 4,
    "residual_weight": 0.7,
    "attention_chunk_size": 5,
    "attention_context_left": 6,
    "attention_logit_cap": 3.0,
    "rms_norm_eps": 0.05,
    "gradient_clipping": 2.0,
    "output_proj_dims": 40,
}
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for p in m.content %}{{ 'AUDIO' if p.type == 'audio' else p.text }}"
    "{% endfor %}{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
PROJECTORS = {
    "ultravox": {"projector_ln_mid": True},
    "ultravox-post-norm": {"projector_act": "gelu"},
    "ultravox-transformer": {"num_projector_layers": 2},
}


def clip(seconds, seed=0, rate=RATE):
    """A few tones that swell and fade, over a little noise."""
    random = np.random.default_rng(seed)
    times = np.arange(round(seconds * rate))[:, None] / rate
    tones = np.sin(2 * np.pi * random.uniform(100, 3000, 6) * times) * np.sin(random.uniform(2, 9, 6) * times)
    return (0.1 * tones.sum(1) + random.normal(0, 1e-3, len(times))).astype(np.float32)


def as_file(samples, container="wav", codec="pcm_f32le", rate=RATE, is_streamed=False, options=None):
    """`samples` has one axis, or (channels, samples). A streamed file's header cannot say how long it is."""
    samples = np.atleast_2d(samples)
    layout = "mono" if len(samples) == 1 else "stereo"
    file = io.BytesIO()
    target = type("Pipe", (), {"write": staticmethod(file.write)})() if is_streamed else file
    with av.open(target, "w", format=container, options=options) as output:
        stream = output.add_stream(codec, rate=rate, layout=layout, options={"strict": "experimental"})
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), format="fltp", layout=layout)
        frame.rate = rate
        frame.pts = 0
        output.mux(stream.encode(frame) + stream.encode())
    return file.getvalue()


def _text(family):
    return tiny.CONFIGS[family]().to_dict() | {"max_position_embeddings": 1024}


def save_model(family, folder):
    torch.manual_seed(0)
    if family in PROJECTORS:
        return _save_ultravox(folder, PROJECTORS[family])
    if family.startswith("gemma4"):
        return _save_gemma(family, folder)
    if family == "qwen2-audio":
        tower = _WHISPER | {"max_source_positions": 150}
        config = transformers.Qwen2AudioConfig(audio_config=tower, text_config=_text("qwen2"), audio_token_index=AUDIO)
        model = transformers.Qwen2AudioForConditionalGeneration(config)
    else:
        tower = _WHISPER | {"downsample_hidden_size": 6, "n_window_infer": 200, "output_dim": tiny.HIDDEN}
        ids = {"audio_token_id": AUDIO, "eos_token_id": tiny.EOS, "pad_token_id": 0}
        config = transformers.Qwen3ASRConfig(audio_config=tower, text_config=_text("qwen3"), **ids)
        model = transformers.Qwen3ASRForConditionalGeneration(config)
    tiny.randomised(model).save_pretrained(folder)
    return tiny.save_tokenizer(folder, _SPECIALS[family], _TEMPLATE.replace("AUDIO", PLACEHOLDERS[family]))


def _save_gemma(family, folder):
    if family == "gemma4":
        config = transformers.Gemma4Config(audio_config=_CONFORMER, text_config=_text("gemma4-shared"), **_GEMMA_IDS)
        sizes = {"min_frequency": 50.0, "max_frequency": 7000.0, "mel_floor": 0.01}
        extractor = transformers.Gemma4AudioFeatureExtractor(MEL_BINS, **sizes)
    elif family == "gemma4-wide":  # This has one layer of the published tower.
        tower = {"num_hidden_layers": 1}
        config = transformers.Gemma4Config(audio_config=tower, text_config=_text("gemma4-shared"), **_GEMMA_IDS)
        extractor = transformers.Gemma4AudioFeatureExtractor()
    else:
        text = tiny_vision.unified_text()
        embedder = {"audio_embed_dim": 600, "rms_norm_eps": 0.01}
        config = transformers.Gemma4UnifiedConfig(audio_config=embedder, text_config=text, **_GEMMA_IDS)
        extractor = transformers.Gemma4UnifiedAudioFeatureExtractor(600, audio_samples_per_token=600)
    model = tiny.randomised(transformers.AutoModelForMultimodalLM.from_config(config))
    tiny_vision.order_bounds(model)
    for name, scale in model.named_parameters():
        if ".norm_" in name:  # `randomised` does not know these for norms, and would let them fade a layer out.
            scale.data += 1
    model.lm_head.weight.data[AUDIO] = 0  # transformers could not be fed an answer that has this token.
    model.save_pretrained(folder)
    extractor.save_pretrained(folder)
    return tiny.save_tokenizer(folder, _GEMMA_TOKENS.values(), _TEMPLATE.replace("AUDIO", "<|audio|>"))


def _save_ultravox(folder, options):
    """In three folders, as the published ones are in three repositories. The tokenizer has no audio token."""
    text = transformers.AutoConfig.for_model(**_text("llama"))
    tiny.randomised(transformers.AutoModelForCausalLM.from_config(text)).save_pretrained(folder / "text")
    tiny.save_tokenizer(folder / "text")
    whisper = transformers.WhisperConfig(**_WHISPER, **_DECODER, **_NO_TOKENS, max_source_positions=150)
    tiny.randomised(transformers.WhisperForConditionalGeneration(whisper)).save_pretrained(folder / "whisper")
    links = {"text_model_id": str(folder / "text"), "audio_model_id": str(folder / "whisper")}
    return save_projector(folder / "model", whisper, tiny.HIDDEN, {"hidden_size": 64, **links, **options})


def save_projector(folder, whisper, hidden_size, options):
    config = {"model_type": "ultravox", "architectures": ["UltravoxModel"], "audio_token_index": AUDIO, **options}
    weights = tiny.randomised(Projector(config, whisper, hidden_size)).state_dict(prefix="multi_modal_projector.")
    folder.mkdir(exist_ok=True)
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


class Projector(torch.nn.Module):
    """Ultravox's, which transformers lacks."""

    def __init__(self, config, whisper, hidden_size):
        super().__init__()
        self.is_swiglu = "projector_act" not in config
        self.ln_pre = torch.nn.RMSNorm(8 * whisper.d_model, 1e-6)
        self.layers = None
        if depth := config.get("num_projector_layers"):
            self.linear_in = torch.nn.Linear(8 * whisper.d_model, whisper.d_model)
            self.embed_positions = torch.nn.Embedding(whisper.max_source_positions, whisper.d_model)
            self.layers = torch.nn.ModuleList(WhisperEncoderLayer(whisper) for _ in range(depth))
            self.ln_post = torch.nn.RMSNorm(whisper.d_model, 1e-6)
            self.linear_out = torch.nn.Linear(whisper.d_model, hidden_size)
            return
        inner = config["hidden_size"] // (1 + self.is_swiglu)
        has_middle_norm = config.get("projector_ln_mid")
        self.linear_1 = torch.nn.Linear(8 * whisper.d_model, config["hidden_size"], bias=False)
        self.ln_mid = torch.nn.RMSNorm(inner, 1e-6) if has_middle_norm else torch.nn.Identity()
        self.linear_2 = torch.nn.Linear(inner, hidden_size, bias=False)
        self.ln_post = torch.nn.Identity() if has_middle_norm else torch.nn.RMSNorm(hidden_size, 1e-6)

    def forward(self, x):
        x = self.ln_pre(torch.nn.functional.pad(x, (0, 0, 0, -len(x) % 8)).reshape(-1, 8 * x.shape[1]))
        if self.layers:
            x = self.linear_in(x) + self.embed_positions.weight[: len(x)]
            for layer in self.layers:
                x = layer(x[None], None)[0]
            return self.linear_out(self.ln_post(x))
        x = self.linear_1(x)
        first, second = x.chunk(2, 1)
        x = first * torch.nn.functional.silu(second) if self.is_swiglu else torch.nn.functional.gelu(x)
        return self.ln_post(self.linear_2(self.ln_mid(x)))


class Ultravox:
    """transformers' Whisper encoder, with its positions cut to each window's length, and the projector."""

    def __init__(self, folder, dtype="float32"):
        config = json.loads((folder / "config.json").read_text())
        self.language_model = transformers.AutoModelForCausalLM.from_pretrained(config["text_model_id"], dtype=dtype)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(config["text_model_id"])
        self.whisper = transformers.WhisperModel.from_pretrained(config["audio_model_id"], dtype=dtype).encoder
        self.extractor = transformers.WhisperFeatureExtractor(self.whisper.config.num_mel_bins)
        self.projector = Projector(config, self.whisper.config, self.language_model.config.hidden_size).eval()
        stored = safetensors.torch.load_file(folder / "model.safetensors")
        self.projector.load_state_dict({name.partition(".")[2]: tensor for name, tensor in stored.items()})
        self.projector.to(self.whisper.dtype)

    def encoded(self, features):
        whisper = self.whisper
        gelu = torch.nn.functional.gelu
        x = gelu(whisper.conv2(gelu(whisper.conv1(features.to(whisper.dtype))))).transpose(1, 2)
        x = x + whisper.embed_positions.weight[: x.shape[1]]
        for layer in whisper.layers:
            x = layer(x, None)
        return whisper.layer_norm(x)[0]

    @torch.no_grad()
    def rows(self, samples):
        samples = np.pad(samples, (0, max(320 - len(samples), 0)))
        how = {"padding": "longest", "pad_to_multiple_of": 160, "truncation": False, "return_tensors": "pt"}
        features = self.extractor(samples, sampling_rate=RATE, **how).input_features
        windows = features.split(2 * self.whisper.config.max_source_positions, 2)
        return torch.cat([self.projector(self.encoded(window)) for window in windows])

    @torch.no_grad()
    def embeds(self, text, clips):
        """The prompt's ids, and its rows."""
        first, *rest = (self.tokenizer.encode(one, add_special_tokens=False) for one in text.split("<|audio|>"))
        ids = list(first)
        rows = [self.embed(first)]
        for samples, after in zip(clips, rest, strict=True):
            rows += [self.rows(samples), self.embed(after)]
            ids += [AUDIO] * len(rows[-2]) + after
        return ids, torch.cat(rows)

    def embed(self, ids):
        return self.language_model.get_input_embeddings()(torch.tensor(ids, dtype=torch.long))

    @torch.no_grad()
    def ids_and_logits(self, text, clips, more):
        ids, rows = self.embeds(text, clips)
        return ids, self.language_model(inputs_embeds=torch.cat([rows, self.embed(more)])[None]).logits[0]


class Qwen:
    """The model and its processor, as transformers has them."""

    def __init__(self, family, folder):
        names = dict(zip(("audio_token", "audio_bos_token", "audio_eos_token"), _SPECIALS[family], strict=False))
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, extra_special_tokens=names, pad_token="</s>"
        )
        if family == "qwen2-audio":
            self.model = transformers.Qwen2AudioForConditionalGeneration.from_pretrained(folder)
            extractor = transformers.WhisperFeatureExtractor(MEL_BINS, chunk_length=3)
            self.processor = transformers.Qwen2AudioProcessor(extractor, self.tokenizer)
        else:
            self.model = transformers.Qwen3ASRForConditionalGeneration.from_pretrained(folder)
            self.processor = transformers.Qwen3ASRProcessor(
                transformers.Qwen3ASRFeatureExtractor(MEL_BINS), self.tokenizer
            )

    def windows(self, samples):
        """Qwen2-Audio's processor drops all after its window, so it is given each window as a clip."""
        if isinstance(self.processor, transformers.Qwen3ASRProcessor):
            return [samples]
        window = self.processor.feature_extractor.n_samples
        return np.split(samples, range(window, len(samples), window))

    @torch.no_grad()
    def ids_and_logits(self, text, clips, more):
        # Each clip is processed alone, since a batch pads its shorter ones.
        token = self.processor.audio_token
        inputs = []
        counts = []
        for samples in clips:
            windows = [
                self.processor(text=token, audio=window, sampling_rate=RATE, return_tensors="pt")
                for window in self.windows(samples)
            ]
            counts.append(sum(int((one.pop("input_ids") == AUDIO).sum()) for one in windows))
            inputs += windows
        first, *rest = text.split(token)
        ids = self.tokenizer.encode(
            first + "".join(token * count + after for count, after in zip(counts, rest, strict=True))
        )
        features = {name: _joined([one[name] for one in inputs]) for name in inputs[0] if name != "attention_mask"}
        all_ids = torch.tensor([ids + more])
        return ids, self.model(all_ids, attention_mask=torch.ones_like(all_ids), **features).logits[0]


class Gemma:
    """The model, its feature extractor, and the text of its processor, which cannot be made without torchvision."""

    def __init__(self, family, folder):
        self.model = transformers.AutoModelForMultimodalLM.from_pretrained(folder).requires_grad_(False)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
        is_unified = family == "gemma4-unified"
        self.processor = transformers.Gemma4UnifiedProcessor if is_unified else transformers.Gemma4Processor

    def features(self, clips):
        return self.extractor(clips, truncation=False, return_tensors="pt")

    def ids_and_logits(self, text, clips, more):
        features = self.features(clips)
        first, *rest = text.split("<|audio|>")
        for index, after in enumerate(rest):
            first += self.processor.replace_audio_token(SimpleNamespace(**_GEMMA_TOKENS), features, index) + after
        ids = self.tokenizer.encode(first)
        return ids, self.model(torch.tensor([ids + more]), **features).logits[0]


def _joined(tensors):
    longest = max(tensor.shape[-1] for tensor in tensors)
    return torch.cat([torch.nn.functional.pad(tensor, (0, longest - tensor.shape[-1])) for tensor in tensors])


def reference_for(family, folder):
    if family.startswith("gemma4"):
        return Gemma(family, folder)
    return Ultravox(folder) if family in PROJECTORS else Qwen(family, folder)


def assert_same(reference, output, text, clips, count=4):
    """The same prompt ids, all `count` greedy tokens, and their logprobs within the tolerance."""
    [choice] = output.outputs
    assert_complete(choice, count)
    ids, logits = reference.ids_and_logits(text, clips, choice.token_ids[:-1])
    assert output.prompt_token_ids == ids
    assert_greedy(choice, logits.log_softmax(-1).numpy()[-count:])
