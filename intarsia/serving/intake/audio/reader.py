"""The source of spans for audio, whether it comes as a file, as samples, as embeddings or by uuid."""

import hashlib
from collections.abc import Sequence
from typing import Any

from intarsia.model.towers.audio import Audio
from intarsia.serving.config import EngineConfig
from intarsia.serving.engine.encoding import Encoding
from intarsia.serving.engine.host_rows import HostRows
from intarsia.serving.engine.limits import Limits
from intarsia.serving.engine.prompt import Placement
from intarsia.serving.errors import InputError
from intarsia.serving.intake.audio.inputs import AudioEmbeddings, Clip, Waveform, split_clips
from intarsia.serving.intake.audio.listeners import Listener
from intarsia.serving.intake.audio.samples import to_samples
from intarsia.serving.intake.media.placeholders import Placeholder
from intarsia.serving.intake.media.reader import MediaReader
from intarsia.serving.intake.media.urls import Url
from intarsia.serving.intake.parts import DataPart
from intarsia.serving.intake.plan import Segment
from intarsia.serving.intake.raw_rows import own_copy, read_rows
from intarsia.serving.intake.sources import PromptContext
from intarsia.serving.tokenizer import Tokenizer

_PLACEHOLDER = "<|audio|>"  # for a model that has none of its own


class AudioReader(MediaReader[Any]):
    """Its cache holds embeddings, or what the listener has prepared."""

    kind = "audio"

    def __init__(
        self,
        audio: Audio | None,
        listener: Listener | None,
        tokenizer: Tokenizer | None,
        options: EngineConfig,
        limits: Limits,
    ) -> None:
        super().__init__(_placeholder(audio, tokenizer), options, limits)
        self.audio = audio
        self._listener = listener
        self._placement = Placement(audio.token_id if audio else 0, modality=self.kind)

    def split(self, given: Any, field: str) -> list[Clip]:
        return split_clips(given, self._limits.hidden_size, field)

    def plan(self, part: DataPart, context: PromptContext) -> list[Segment]:
        field = part.field
        salt = context.cache_salt
        clip = self._single(part)
        if clip is None:
            prepared = self._cache.get_by_uuid(salt, part.uuid, field)
        elif isinstance(clip, AudioEmbeddings):
            prepared = self._prepare_embeddings(clip, field, salt, part.uuid)
        else:
            prepared = self._prepare(clip, field, salt, part.uuid)

        if isinstance(prepared, AudioEmbeddings):
            return [Segment(field, rows=prepared.rows, placement=self._placement)]
        stretches = self._require_listener(field).rows_of(prepared, salt, field)
        context.add_encoder_bytes(sum(rows.nbytes for rows in stretches), field)
        return [Segment(field, rows=rows, placement=self._placement) for rows in stretches]

    def rows_of(self, clip: bytes | Waveform, field: str) -> Sequence[Encoding | HostRows]:
        """For a caller who wants the rows themselves."""
        return self._require_listener(field).rows_of(self._prepare(clip, field), None, field)

    def decode(self, clip: bytes | Waveform, field: str) -> Waveform:
        """In one channel, at the listener's rate."""
        rate = self._require_listener(field).sampling_rate
        return Waveform(to_samples(clip, rate, self._options.max_audio_seconds, field)[:, None], rate)

    def _prepare(
        self, clip: bytes | Waveform | Url, field: str, salt: str | None = None, uuid: str | None = None
    ) -> Any:
        """A file is known by its bytes, so a repeated one is not even decoded."""
        listener = self._require_listener(field)  # before anything is fetched
        if isinstance(clip, Url):
            clip = self._urls.read(clip.url, field)
        if isinstance(clip, bytes):
            digest = hashlib.sha256(b"file" + clip).digest()
        else:
            clip = self.decode(clip, field)
            digest = hashlib.sha256(b"samples" + clip.samples.tobytes()).digest()
        prepared = self._cache.get(salt, digest)
        if prepared is None:
            prepared = listener.prepare(self.decode(clip, field).samples[:, 0], field)
        self._cache.put(salt, digest, prepared, prepared.nbytes, uuid)
        return prepared

    def _prepare_embeddings(
        self, given: AudioEmbeddings, field: str, salt: str | None, uuid: str | None
    ) -> AudioEmbeddings:
        rows = read_rows(given.rows, self._limits.hidden_size, field)
        self._check_embeddings(len(rows), field)
        if uuid is None:
            return AudioEmbeddings(rows)
        owned = AudioEmbeddings(own_copy(rows, self._limits.activation_dtype, field))
        digest = hashlib.sha256(owned.rows.dtype.name.encode() + owned.rows.tobytes()).digest()
        self._cache.put(salt, digest, owned, owned.rows.nbytes, uuid)
        return owned

    def _require_listener(self, field: str) -> Listener:
        if self._listener is None:
            raise InputError(f"{field} is sound, but limit_mm_per_prompt is 0: only embeddings are accepted.", field)
        return self._listener


def _placeholder(audio: Audio | None, tokenizer: Tokenizer | None) -> Placeholder:
    token = audio.placeholder if audio else _PLACEHOLDER
    text = audio.placeholder_text if audio else _PLACEHOLDER
    if tokenizer is None:
        return Placeholder((audio.token_id,) if audio else ())
    # Ultravox's is no token of its own in most tokenizers.
    own_id = tokenizer.backend.token_to_id(token)
    ids = tokenizer.encode(token, add_special_tokens=False) if own_id is None else [own_id]
    return Placeholder(tuple(ids), token, text)
