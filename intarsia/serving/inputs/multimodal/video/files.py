"""Decodes the wanted frames of a video file with FFmpeg, through PyAV, and as few others as it can."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from intarsia.model.modalities.video import Indices
from intarsia.ops import host_limits
from intarsia.serving.inputs.multimodal.mp4_tables import check_sample_count
from intarsia.serving.inputs.multimodal.video.packets import Packets, with_content
from intarsia.serving.types.errors import InputError

MAX_FRAME_PIXELS = 8192 * 4352  # This is the largest frame of H.264 and HEVC.
_MAX_DECODED_PIXELS = 2**38  # An hour of 1080p at 30 frames a second has a little fewer.
_FORMAT_NAMES = "MP4, MOV, WebM, MKV, AVI, MPEG-TS, MPEG, FLV, WMV, Ogg or GIF"
_OPTIONS = {
    # FFmpeg reads more formats, but some of them are playlists, which would make it open other files and URLs.
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,gif",
    "protocol_whitelist": "none",
    "max_pixels": str(MAX_FRAME_PIXELS),
}
_MOST_THREADS = 4
_MOST_MISSING_FRAMES = 2  # If a wanted frame does not decode, one that is at most this far away stands in.
# The key has the signs of the first two rows and columns of a frame's display matrix.
_TRANSPOSE_BY_MATRIX = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}


class VideoFile:
    """Shows a file as a player would: upright, with square pixels, and each frame at its own time."""

    def __init__(self, file: BinaryIO, max_seconds: int, field: str) -> None:
        self._file = file
        self._field = field
        check_sample_count(file, field)
        with self._open() as track:
            self.pixels = track.codec_context.width * track.codec_context.height
            if not 0 < self.pixels <= MAX_FRAME_PIXELS:
                raise InputError(f"{field} has frames of over {MAX_FRAME_PIXELS} pixels, or of no known size.", field)
            self._packets = Packets.of(track, max_seconds, field)
        self.timeline = self._packets.timeline

    def pictures(self, indices: Indices) -> Generator[Image.Image, None, None]:
        """Yields the picture at each of these steps of the timeline, which must be in order."""
        wanted, repeats = np.unique(self._packets.frames_at(indices), return_counts=True)
        with self._open() as track:
            for frame, count in zip(self._nearest(track, wanted), repeats.tolist(), strict=True):
                yield from [_as_shown(frame, track)] * count

    def _nearest(self, track: Any, wanted: Indices) -> Iterator[Any]:
        """Yields a decoded frame for each wanted number."""
        decoded = self._numbered(track, wanted)
        number, frame = -1 - _MOST_MISSING_FRAMES, None
        for target in wanted.tolist():
            while number < target and (following := next(decoded, None)):
                number, frame = following
            if frame is None or frame.is_corrupt or abs(number - target) > _MOST_MISSING_FRAMES:
                seconds = self._packets.seconds[target]
                raise InputError(
                    f"{self._field} is damaged: the frame at {seconds:.1f} s does not decode.", self._field
                )
            yield frame

    def _numbered(self, track: Any, wanted: Indices) -> Iterator[tuple[int, Any]]:
        """Yields the frames that are decoded on the way to the wanted ones, each after its number."""
        packets = self._packets
        frames = self._decode(track, wanted)
        if packets.stamps is None:
            return enumerate(frames)
        stamps = packets.stamps[packets.packet_of_frame]
        return ((int(np.searchsorted(stamps, frame.pts, "right")) - 1, frame) for frame in frames)

    def _decode(self, track: Any, wanted: Indices) -> Iterator[Any]:
        runs = self._packets.runs_for(wanted)
        has_stamps = self._packets.stamps is not None
        is_wanted = set(self._packets.packet_of_frame[wanted].tolist())
        codec = track.codec_context
        codec.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
        codec.thread_type = "AUTO"
        codec.thread_count = min(host_limits.thread_count(), _MOST_THREADS)
        # In other codecs, a frame that is marked as no reference may still be one for another layer.
        may_skip = has_stamps and codec.name == "h264"
        pixels_left = _MAX_DECODED_PIXELS
        self._check_work(pixels_left - self.pixels * sum(map(len, runs)))

        packets = with_content(track)
        position = 0
        for run in runs:
            key_stamp = None
            for index, packet in zip(run, islice(packets, run.start - position, None), strict=False):
                key_stamp = packet.pts if index == run.start else key_stamp
                if has_stamps and packet.pts < key_stamp:  # It leans on frames from before the run.
                    continue
                codec.skip_frame = "NONREF" if may_skip and index not in is_wanted else "DEFAULT"
                yield from codec.decode(packet)
                pixels_left -= codec.width * codec.height  # Frames may grow along the way.
                self._check_work(pixels_left)
            yield from codec.decode(None)
            codec.flush_buffers()
            position = run.stop

    def _check_work(self, pixels_left: int) -> None:
        if pixels_left < 0:
            raise InputError(
                f"Reaching the wanted frames of {self._field} would decode over {_MAX_DECODED_PIXELS} pixels; ask for "
                "fewer frames, or send a smaller video or one with more key frames.",
                self._field,
            )

    @contextmanager
    def _open(self) -> Iterator[Any]:
        """Yields the file's main video track, and turns FFmpeg's errors into refusals."""
        import av

        field = self._field
        self._file.seek(0)
        try:
            container = av.open(self._file, "r", options=_OPTIONS, metadata_errors="ignore")
        except (av.FFmpegError, OSError, ValueError):
            raise InputError(f"{field} is damaged, or no video file; expected {_FORMAT_NAMES}.", field) from None
        with container:
            track = container.streams.best("video")
            if track is None or not track.codec_context or track.disposition & av.stream.Disposition.attached_pic:
                raise InputError(f"{field} has no video track that FFmpeg can decode.", field)
            try:
                yield track
            except av.FFmpegError as error:
                raise InputError(f"{field} is a damaged video file ({type(error).__name__}).", field) from None


def _as_shown(frame: Any, track: Any) -> Image.Image:
    picture = Image.fromarray(frame.to_ndarray(format="rgb24"))
    if (stretch := track.sample_aspect_ratio or 1) != 1:
        # Only one edge shrinks, so that a header cannot make a frame enormous.
        width, height = picture.size
        size = (width, round(height / stretch)) if stretch > 1 else (round(width * stretch), height)
        picture = picture.resize((max(size[0], 1), max(size[1], 1)), Image.Resampling.BICUBIC)
    if matrix := frame.side_data.get("DISPLAYMATRIX"):
        turn = np.frombuffer(matrix, np.int32)[[0, 1, 3, 4]]
        signs = np.round(turn / max(np.abs(turn).max(), 1)).astype(int)
        if (transpose := _TRANSPOSE_BY_MATRIX.get(tuple(signs.tolist()))) is not None:
            picture = picture.transpose(transpose)
    return picture
