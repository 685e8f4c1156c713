"""Takes a video from its file, URL or frames to the inputs of the tower, unless the cache has those."""

import hashlib
import io
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from PIL import Image

from intarsia.model.modalities.video import Indices, VideoLayout
from intarsia.ops import host_limits
from intarsia.serving.engine.request.spans.encoding import Encoding
from intarsia.serving.inputs.multimodal.holding import Hold
from intarsia.serving.inputs.multimodal.images.segments import VisualRows
from intarsia.serving.inputs.multimodal.urls import Url, UrlReader
from intarsia.serving.inputs.multimodal.video.files import VideoFile
from intarsia.serving.inputs.multimodal.video.frames import Frames, Picked, check_count, frames_in_url
from intarsia.serving.inputs.multimodal.video.options import METADATA_RULES
from intarsia.serving.inputs.multimodal.video.processor import Job, VideoProcessor
from intarsia.serving.inputs.multimodal.video.sampling import at_most, pick_from_file, pick_from_frames
from intarsia.serving.inputs.processor_cache import ProcessorCache
from intarsia.serving.thread_pools.cancellable import stepping_aside
from intarsia.serving.thread_pools.waiting import PatientLock
from intarsia.serving.types.errors import InputError

_WORKING_BYTES = 64  # A pixel of one frame can take this much in the decoder, which keeps many frames.
_DOWNLOAD_SECONDS = 30
_turn_to_decode = PatientLock("their videos to be decoded", holders=max(host_limits.thread_count() // 2, 1))


class PreparedVideo(NamedTuple):
    rows: VisualRows
    layout: VideoLayout
    digest: bytes = b""  # This is its key in the cache, if it is there.
    options_key: bytes | None = None  # Embeddings have none.


class _Source(NamedTuple):
    """Describes a video whose frames have been picked, and not yet decoded."""

    picked: Picked
    pixels: int  # One frame has this many.
    pictures: Callable[[Indices], Generator[Image.Image, None, None]]


class VideoLoader:
    def __init__(
        self, processor: VideoProcessor, urls: UrlReader, cache: ProcessorCache[PreparedVideo], max_seconds: int
    ) -> None:
        self.processor = processor
        self._urls = urls
        self._cache = cache
        self._max_seconds = max_seconds

    def load(self, given: Path | bytes | Url | Frames, job: Job) -> PreparedVideo:
        """Returns a video's frames as the tower takes them. A repeated video is not decoded again."""
        options_key = job.options.key
        with ExitStack() as cleanup, stepping_aside():
            content_key, pick = self._open(given, job, cleanup)
            digest = hashlib.sha256(options_key + content_key + bytes(job.wants_scores)).digest()
            if prepared := self._cache.get(job.salt, digest):
                return prepared
            with _turn_to_decode:
                prepared = self._cache.get(job.salt, digest)  # Another request may have decoded it meanwhile.
                prepared = prepared or PreparedVideo(*self._process(pick(), job), digest, options_key)
                self._cache.put(job.salt, digest, prepared, prepared.rows.nbytes)
        return prepared

    def _open(
        self, given: Path | bytes | Url | Frames, job: Job, cleanup: ExitStack
    ) -> tuple[bytes, Callable[[], _Source]]:
        """Returns a hash of a video's content, and a function that picks its frames."""
        most_frames = -1
        if isinstance(given, Url) and (encoded := frames_in_url(given.url)):
            check_count(encoded, job.field)
            metadata = {name: value for name, value in job.options.io.items() if name in METADATA_RULES and value != -1}
            given = Frames(encoded, {"fps": 1} | metadata)
            most_frames = job.options.io.get("num_frames", -1)
        if isinstance(given, Frames):
            return b"frames" + given.digest(job.field), partial(self._pick_from_frames, given, most_frames, job)
        file = cleanup.enter_context(self._open_file(given, job.field, job.hold))
        return b"file" + hashlib.file_digest(file, "sha256").digest(), partial(self._pick_from_file, file, job)

    def _open_file(self, given: Path | bytes | Url, field: str, hold: Hold) -> Any:
        if isinstance(given, Url):
            return self._urls.open(given.url, field, hold, _DOWNLOAD_SECONDS)
        if isinstance(given, bytes):
            return io.BytesIO(given)
        try:
            return given.expanduser().open("rb")
        except OSError as error:
            raise InputError(f"{field} could not be read from {given}: {error.strerror}.", field) from None

    def _pick_from_file(self, opened: BinaryIO, job: Job) -> _Source:
        file = VideoFile(opened, self._max_seconds, job.field)
        return _Source(pick_from_file(self.processor.video, file.timeline, job.options), file.pixels, file.pictures)

    def _pick_from_frames(self, frames: Frames, most: int, job: Job) -> _Source:
        picked = at_most(pick_from_frames(self.processor.video, frames, job.options, job.field), most)
        return _Source(picked, frames.pixels(job.field), partial(frames.pictures, field=job.field))

    def _process(self, source: _Source, job: Job) -> tuple[Encoding, VideoLayout]:
        job.hold(source.pixels * _WORKING_BYTES)
        with closing(source.pictures(source.picked.indices)) as pictures:
            return self.processor.process(pictures, source.picked, job)
