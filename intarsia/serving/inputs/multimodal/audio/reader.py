"""Makes segments of audio, whether it comes as a file, as samples, as embeddings or by uuid."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from intarsia.model.modalities.audio import Audio
from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.engine.request.prompt import Placement
from intarsia.serving.engine.request.spans.encoding import Encoding
from intarsia.serving.engine.request.spans.host_rows import HostRows
from intarsia.serving.inputs.multimodal.audio.encoders import AudioEncoder
from intarsia.serving.inputs.multimodal.audio.inputs import AudioEmbeddings, Clip, Waveform, split_clips
from intarsia.serving.inputs.multimodal.audio.samples import Samples, to_samples
from intarsia.serving.inputs.multimodal.holding import Hold, temporarily, unlimited
from intarsia.serving.inputs.multimodal.placeholders import Placeholder
from intarsia.serving.inputs.multimodal.reader import MediaReader
from intarsia.serving.inputs.multimodal.urls import Url
from intarsia.serving.inputs.prompt.context import PromptContext
from intarsia.serving.inputs.prompt.parts import DataPart
from intarsia.serving.inputs.prompt.plan import Segment
from intarsia.serving.inputs.tensors.raw_rows import own_copy, read_rows, stored_bytes
from intarsia.serving.tokenizer.tokenizer import Tokenizer
from intarsia.serving.types.errors import InputError

_PLACEHOLDER = "<|audio|>"  # This serves a model that has no placeholder of its own.


class AudioReader(MediaReader[Any]):
    """Reads a prompt's audio parts. Its cache holds embeddings, or what the encoder has prepared."""

    kind = "audio"

    def __init__(
        self,
        audio: Audio | None,
        encoder: AudioEncoder | None,
        tokenizer: Tokenizer | None,
        options: EngineConfig,
        limits: Limits,
    ) -> None:
        super().__init__(_placeholder(audio, tokenizer), options, limits)
        self.audio = audio
        self._encoder = encoder
        self._placement = Placement(audio.token_id if audio else 0, modality=self.kind)

    def split(self, given: Any, field: str) -> list[Clip]:
        return split_clips(given, self._limits.hidden_size, field)

    def plan(self, part: DataPart, context: PromptContext) -> list[Segment]:
        """Returns the clip's rows, with any tokens that the model puts around them."""
        rows = self._segments_of_rows(part, context)
        if self.audio is None:
            return rows
        before = Segment(part.field, ids=np.array(self.audio.ids_before, np.int32))
        after = Segment(part.field, ids=np.array(self.audio.ids_after, np.int32))
        return list(filter(len, [before, *rows, after]))

    def _segments_of_rows(self, part: DataPart, context: PromptContext) -> list[Segment]:
        field = part.field
        salt = context.cache_salt
        clip = self._single(part)
        if isinstance(clip, AudioEmbeddings):
            return [self._segment_of_embeddings(self._prepare_embeddings(clip, part, context), field)]

        with temporarily(context.hold) as hold:
            if clip is None:
                prepared = context.recall(self._cache, part)
            else:
                with temporarily(hold) as hold_while_decoding:
                    prepared = self._prepare(clip, field, salt, part.uuid, hold_while_decoding)
            if isinstance(prepared, AudioEmbeddings):
                return [self._segment_of_embeddings(prepared, field)]
            hold(prepared.nbytes)  # A user's encoder gets a copy, and may take long over it.
            stretches = self._require_encoder(field).rows_of(prepared, salt, field, hold)
        context.add_encoder_bytes(sum(rows.nbytes for rows in stretches), field)
        return [Segment(field, rows=rows, placement=self._placement) for rows in stretches]

    def rows_of(self, clip: bytes | Waveform, field: str) -> Sequence[Encoding | HostRows]:
        """Returns a clip's rows in stretches, for a caller who wants the rows themselves."""
        return self._require_encoder(field).rows_of(self._prepare(clip, field), None, field, unlimited)

    def decode(self, clip: bytes | Waveform, field: str, hold: Hold) -> Waveform:
        """Decodes a clip into one channel, at the encoder's rate."""
        return Waveform(self._samples(clip, field, hold)[:, None], self._require_encoder(field).sampling_rate)

    def _samples(self, clip: bytes | Waveform, field: str, hold: Hold) -> Samples:
        rate = self._require_encoder(field).sampling_rate
        return to_samples(clip, rate, self._options.max_audio_seconds, field, hold)

    def _prepare(
        self,
        clip: bytes | Waveform | Url,
        field: str,
        salt: str | None = None,
        uuid: str | None = None,
        hold: Hold = unlimited,
    ) -> Any:
        """Has the encoder prepare a clip, unless that is cached. A repeated file is not even decoded."""
        encoder = self._require_encoder(field)  # This may refuse the clip before anything is fetched.
        if isinstance(clip, Url):
            clip = self._urls.read(clip.url, field, hold)
        samples = None
        if isinstance(clip, bytes):
            digest = b"file" + hashlib.sha256(clip).digest()
        else:
            samples = self._samples(clip, field, hold)
            digest = b"samples" + hashlib.sha256(samples.data).digest()
        prepared = self._cache.get(salt, digest)
        if prepared is None:
            if samples is None:
                samples = self._samples(clip, field, hold)
            prepared = encoder.prepare(samples, field, hold)
        self._cache.put(salt, digest, prepared, prepared.nbytes, uuid)
        return prepared

    def _segment_of_embeddings(self, embeddings: AudioEmbeddings, field: str) -> Segment:
        return Segment(field, rows=embeddings.rows, placement=self._placement)

    def _prepare_embeddings(self, given: AudioEmbeddings, part: DataPart, context: PromptContext) -> AudioEmbeddings:
        field = part.field
        rows = read_rows(given.rows, self._limits.hidden_size, field)
        self._check_embeddings(len(rows), field)
        if part.uuid is None:
            return AudioEmbeddings(rows)
        context.hold(stored_bytes(rows, self._limits.activation_dtype))
        owned = AudioEmbeddings(own_copy(rows, self._limits.activation_dtype, field))
        digest = hashlib.sha256(owned.rows.dtype.name.encode() + owned.rows.tobytes()).digest()
        self._cache.put(context.cache_salt, digest, owned, owned.rows.nbytes, part.uuid)
        return owned

    def _require_encoder(self, field: str) -> AudioEncoder:
        if self._encoder is None:
            is_allowed = self._options.media_limit(self.kind)
            cause = "the model's weights lack its audio tower" if is_allowed else "limit_mm_per_prompt is 0"
            raise InputError(f"{field} is sound, but {cause}: only embeddings are accepted.", field)
        return self._encoder


def _placeholder(audio: Audio | None, tokenizer: Tokenizer | None) -> Placeholder:
    token = audio.placeholder if audio else _PLACEHOLDER
    text = audio.placeholder_text if audio else _PLACEHOLDER
    if tokenizer is None:
        return Placeholder((audio.token_id,) if audio else ())
    # In most tokenizers, Ultravox's placeholder is no token of its own.
    own_id = tokenizer.backend.token_to_id(token)
    ids = tokenizer.encode(token, add_special_tokens=False) if own_id is None else [own_id]
    return Placeholder(tuple(ids), token, text, numbered_text=audio.numbered_text if audio else "")
