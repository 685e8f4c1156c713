"""Makes segments of videos, whether they come as files, as frames, as embeddings or by uuid."""

import hashlib
import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from intarsia.model.modalities.video import Indices, Video, VideoLayout
from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.engine.request.prompt import Placement
from intarsia.serving.engine.request.spans.encoding import Encoding
from intarsia.serving.inputs.multimodal.holding import temporarily
from intarsia.serving.inputs.multimodal.images.processor import as_input_error
from intarsia.serving.inputs.multimodal.images.segments import VisualRows, rows_at, to_segments
from intarsia.serving.inputs.multimodal.placeholders import Placeholder
from intarsia.serving.inputs.multimodal.reader import MediaReader
from intarsia.serving.inputs.multimodal.tower_runner import TowerRunner
from intarsia.serving.inputs.multimodal.video.embeddings import Embeddings
from intarsia.serving.inputs.multimodal.video.frames import Frames
from intarsia.serving.inputs.multimodal.video.inputs import SingleVideo, split_videos
from intarsia.serving.inputs.multimodal.video.loader import PreparedVideo, VideoLoader
from intarsia.serving.inputs.multimodal.video.processor import Job, VideoProcessor
from intarsia.serving.inputs.multimodal.video.pruning import kept_rows
from intarsia.serving.inputs.multimodal.video.sampling import VideoOptions
from intarsia.serving.inputs.processor_cache import ProcessorCache
from intarsia.serving.inputs.prompt.context import PromptContext
from intarsia.serving.inputs.prompt.parts import DataPart
from intarsia.serving.inputs.prompt.plan import Segment
from intarsia.serving.inputs.tensors.raw_rows import own_copy, stored_bytes
from intarsia.serving.thread_pools.cancellable import check_cancelled, stepping_aside
from intarsia.serving.tokenizer.tokenizer import Tokenizer
from intarsia.serving.types.errors import InputError

_LEAST_CACHE_BYTES = 2**28
_MOST_ENCODED_ROWS = 2**20  # A video whose rows go to the caller may have this many.


class VideoReader(MediaReader[PreparedVideo]):
    kind = "video"

    def __init__(
        self,
        video: Video,
        processor: VideoProcessor | None,
        towers: TowerRunner,
        tokenizer: Tokenizer | None,
        options: EngineConfig,
        limits: Limits,
    ) -> None:
        super().__init__(_placeholder(video, tokenizer), options, limits)
        self.video = video
        self._towers = towers
        self._kept_share = 1 - (options.video_pruning_rate or 0)
        # The cache has room for the longest video that the context takes, even if half of its inputs is padding.
        row_bytes = 3 * video.frames_at_once * video.row_edge**2
        most_bytes = int(2 * row_bytes * limits.max_model_len / self._kept_share)
        self._cache = ProcessorCache(max(most_bytes, _LEAST_CACHE_BYTES))
        self._loader = VideoLoader(processor, self._urls, self._cache, options.max_video_seconds) if processor else None
        self._selections: ProcessorCache[Indices] = ProcessorCache()

    def split(self, given: Any, field: str) -> list[SingleVideo]:
        return split_videos(given, self.video, field)

    def plan(self, part: DataPart, context: PromptContext) -> list[Segment | str]:
        """Returns each frame's rows, with the text and tokens that the model puts around and between them."""
        prepared = self._prepare_part(part, context)
        rows, layout = self._pruned(prepared, context)
        with as_input_error(part.field):
            items = self.video.expand(layout)
        return to_segments(items, rows, partial(self._placement, layout), self._limits, part.field)

    def prepare(
        self, given: SingleVideo, field: str, io_options: Mapping[str, Any], processor_kwargs: Any, wants_scores: bool
    ) -> tuple[Encoding, VideoLayout]:
        """Decodes and resizes a video's frames, for a caller who wants its rows and not an answer."""
        if not isinstance(given, Path | bytes | Frames):
            raise InputError(f"{field} must be a file's path or bytes, or frames.", field)
        options = self._require_loader(field).processor.options(io_options, processor_kwargs)
        job = Job(field, options, _MOST_ENCODED_ROWS, "That is the most for one video.", wants_scores=wants_scores)
        prepared = self._require_loader(job.field).load(given, job)
        assert isinstance(prepared.rows, Encoding)
        return prepared.rows, prepared.layout

    def _prepare_part(self, part: DataPart, context: PromptContext) -> PreparedVideo:
        given = self._single(part)
        if isinstance(given, Embeddings):
            return self._prepare_embeddings(given, part, context)
        if given is None:
            return self._recall(part, context)
        max_rows = math.ceil(context.limit.max_positions / self._kept_share)
        options = self._options_of(context, part.field)
        with temporarily(context.hold) as hold:
            job = Job(part.field, options, max_rows, context.limit.explanation, hold, context.cache_salt)
            prepared = self._require_loader(job.field).load(given, job)
        context.hold(prepared.rows.nbytes)
        self._cache.put(context.cache_salt, prepared.digest, prepared, prepared.rows.nbytes, part.uuid)
        return prepared

    def _recall(self, part: DataPart, context: PromptContext) -> PreparedVideo:
        """Returns the video that a uuid names. Only its picked frames are kept, so the options must be the same."""
        prepared = context.recall(self._cache, part)
        if prepared.options_key and prepared.options_key != self._options_of(context, part.field).key:
            raise InputError(
                f"{part.field} has only a uuid, whose video was read with other media_io_kwargs or "
                "mm_processor_kwargs; send its content too.",
                part.field,
            )
        return prepared

    def _prepare_embeddings(self, given: Embeddings, part: DataPart, context: PromptContext) -> PreparedVideo:
        rows, layout = given
        share = self._kept_share if self._is_whole(layout) else 1
        self._check_embeddings(int(len(rows) * share), part.field)
        if part.uuid is None:
            return PreparedVideo(rows, layout)
        context.hold(stored_bytes(rows, self._limits.activation_dtype))
        rows = own_copy(rows, self._limits.activation_dtype, part.field)
        digest = hashlib.sha256(rows.view(np.uint8).data)
        for value in layout:
            digest.update(value.tobytes() if isinstance(value, np.ndarray) else ascii(value).encode())
        prepared = PreparedVideo(rows, layout, digest.digest())
        self._cache.put(context.cache_salt, prepared.digest, prepared, rows.nbytes + layout.positions.nbytes, part.uuid)
        return prepared

    def _pruned(self, prepared: PreparedVideo, context: PromptContext) -> tuple[VisualRows, VideoLayout]:
        """Applies `video_pruning_rate`, unless the sender has dropped rows already."""
        rows, layout = prepared.rows, prepared.layout
        rate = self._options.video_pruning_rate
        if not rate or not self._is_whole(layout):
            return rows, layout
        key = prepared.digest + self._towers.version(context.adapter)
        kept = self._selections.get(context.cache_salt, key) if prepared.digest else None
        if kept is None:
            with stepping_aside():
                frames = (self._on_host(rows_at(rows, own), context) for own in layout.rows_by_frame().values())
                kept = kept_rows(frames, rate)
            if prepared.digest:
                self._selections.put(context.cache_salt, key, kept, kept.nbytes)
        return rows[kept], layout._replace(positions=layout.positions[kept])

    def _on_host(self, rows: VisualRows, context: PromptContext) -> np.ndarray:
        check_cancelled()
        if isinstance(rows, np.ndarray):
            return rows
        return self._towers.run(rows, self.video.row_width, context.adapter, context.cache_salt)[0]

    def _is_whole(self, layout: VideoLayout) -> bool:
        if len(layout.positions) != math.prod(self.video.rows_shape(layout.grid)):
            return False
        return np.array_equal(layout.positions, self.video.whole_positions(layout.grid))

    def _placement(self, layout: VideoLayout, rows: Indices) -> Placement:
        positions, extent = self.video.rotary(layout, rows) or (None, 0)
        return Placement(self.video.token_id, self.video.vision.is_bidirectional, positions, extent, self.kind)

    def _options_of(self, context: PromptContext, field: str) -> VideoOptions:
        return self._require_loader(field).processor.options(context.video_io_options, context.mm_processor_kwargs)

    def _require_loader(self, field: str) -> VideoLoader:
        if self._loader is None:
            is_allowed = self._options.media_limit(self.kind)
            cause = "the model has no processor" if is_allowed else "limit_mm_per_prompt is 0"
            raise InputError(f"{field} is a video, but {cause}: only embeddings are accepted.", field)
        return self._loader


def _placeholder(video: Video, tokenizer: Tokenizer | None) -> Placeholder:
    ids = video.placeholder_ids
    if text := video.placeholder_text:  # The model's own template leaves a video out, so it stands where its part is.
        return Placeholder(ids, text, text, numbered_text=text)
    before, after = video.ids_around_placeholder
    tokens = [tokenizer.backend.id_to_token(one) for one in (*before, *ids, *after)] if tokenizer else []
    if not tokens or None in tokens:
        return Placeholder(ids)
    return Placeholder(ids, "".join(tokens[len(before) : len(before) + len(ids)]), "".join(tokens))
