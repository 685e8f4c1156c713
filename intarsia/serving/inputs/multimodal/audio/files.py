"""Decodes an audio file with FFmpeg, through PyAV. What counts is the sound in it, and not its header."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from intarsia.serving.inputs.multimodal.audio.chunks import with_true_length
from intarsia.serving.inputs.multimodal.audio.inputs import RATES
from intarsia.serving.inputs.multimodal.audio.joined import split_files
from intarsia.serving.inputs.multimodal.mp4_tables import check_sample_count
from intarsia.serving.types.errors import InputError

_FORMAT_NAMES = "WAV, FLAC, MP3, Ogg, M4A, WebM, AAC, AIFF or CAF"
_OPTIONS = {
    # FFmpeg reads more formats, but some of them are playlists, which would make it open other files and URLs.
    "format_whitelist": "wav,flac,mp3,ogg,mov,matroska,aac,aiff,caf",
    "protocol_whitelist": "none",
    # Searching a WAV file's samples for another codec would take as long as decoding them.
    "max_probe_packets": "1",
    # Opening a file would otherwise decode its cover, or the first frames of its video, however large.
    "max_pixels": "1",
}
_MOST_PACKETS_PER_SECOND = 400  # Opus has this many at its finest.
_PACKETS_PER_OPENING = 20  # Opening a file counts as this many, since it takes as long.
_SLACK_SECONDS = 0.25  # Codecs pad a clip at both ends.
_LONGEST_PACKET_SECONDS = 5
_MOST_LOST_SECONDS = 0.5
# Nothing in these says where a frame lies, so a packet that does not decode may be a tag or filler.
_BARE_STREAMS = ("mp3", "aac")
# In these, FFmpeg passes over garbled bytes without an error.
_RESYNCING = ("flac", "ogg", "matroska,webm")
_MOST_FRAMING_BYTES = 512  # This much may lie between two packets, such as an Ogg page's header.
_LONGEST_MPEG_FRAME = 2881  # The length is in bytes.
_HEADER_BYTES = 4
# In an MPEG frame's header, these hold the sync word, the version, the rate and the channels.
_FORMAT_BITS = 0xFFFF0CC0


class AudioFile:
    def __init__(self, data: bytes, max_seconds: int, field: str) -> None:
        self._data = data
        self._max_seconds = max_seconds
        self._field = field

    def measure(self) -> float:
        """Adds up the packets' seconds without decoding them. A browser's recording has no duration in its header."""
        seconds = 0.0
        packets = 0
        for file in split_files(self._data):
            packets += _PACKETS_PER_OPENING
            with self._open(file) as track:
                for packet in track.container.demux(track):
                    seconds += _seconds_of(packet)
                    packets += 1
                    self._check_length(max(seconds, packets / _MOST_PACKETS_PER_SECOND))
        return seconds

    def frames(self) -> Iterator[Any]:
        """Yields the decoded frames. Their rate and their channels may change along the way."""
        seconds = 0.0
        for file in split_files(self._data):
            with self._open(file) as track:
                decode = _decode_bare if track.container.format.name in _BARE_STREAMS else self._decode_framed
                for frame in decode(track):
                    if frame.rate < RATES[0]:  # One frame could be resampled into gigabytes.
                        raise InputError(f"{self._field} has a rate of under {RATES[0]} hertz.", self._field)
                    seconds += frame.samples / frame.rate
                    self._check_length(seconds)  # Packets may understate their durations.
                    yield frame

    @contextmanager
    def _open(self, file: bytes) -> Iterator[Any]:
        """Yields the file's audio track, and turns FFmpeg's errors into refusals."""
        import av

        field = self._field
        file = with_true_length(file)
        check_sample_count(io.BytesIO(file), field)
        try:
            container = av.open(io.BytesIO(file), options=_OPTIONS, metadata_errors="ignore")
        except (av.FFmpegError, OSError, ValueError):
            raise InputError(f"{field} is damaged, or no audio file; expected {_FORMAT_NAMES}.", field) from None
        with container:
            tracks = [track for track in container.streams.audio if track.codec_context]
            if not tracks:
                raise InputError(f"{field} has no audio track that FFmpeg can decode.", field)
            if len(tracks) > 1:
                raise InputError(f"{field} has {len(tracks)} audio tracks; send one, or mix them into one.", field)
            try:
                yield tracks[0]
            except InputError:
                raise
            except (av.FFmpegError, OSError, ValueError) as error:
                raise InputError(f"{field} is a damaged audio file ({type(error).__name__}).", field) from None

    def _decode_framed(self, track: Any) -> Iterator[Any]:
        """Decodes a track whose packets are all sound. It may end inside one, and lose a few on the way."""
        import av

        lost_seconds = 0.0
        for packet, skipped_seconds in _packets_and_skips(track):
            lost_seconds += skipped_seconds
            if packet.size and lost_seconds > _MOST_LOST_SECONDS:
                raise InputError(f"{self._field} is a damaged audio file: a part of it does not decode.", self._field)
            try:
                yield from packet.decode()
            except av.FFmpegError:
                lost_seconds += _seconds_of(packet)

    def _check_length(self, seconds: float) -> None:
        if seconds > self._max_seconds + _SLACK_SECONDS:
            raise too_long(self._max_seconds, self._field)


def _packets_and_skips(track: Any) -> Iterator[tuple[Any, float]]:
    """Yields each of a track's packets, with the seconds that are found to be missing before it.

    A jump in time alone may be a pause in the recording. It is a loss only once FFmpeg has passed over bytes too.
    """
    may_skip = track.container.format.name in _RESYNCING
    has_skipped = False
    position = 0  # Up to here, the packets of all tracks account for the file.
    expected_pts = None
    for packet in track.container.demux():
        start = max(packet.pos or 0, position)
        if may_skip and position and start - position > _MOST_FRAMING_BYTES:
            has_skipped = True
        position = start + packet.size
        if packet.stream is not track:
            continue
        jump = 0.0
        if packet.pts is not None:
            if expected_pts is not None:
                jump = float((packet.pts - expected_pts) * track.time_base)
            expected_pts = packet.pts + (packet.duration or 0)
        is_loss = has_skipped and jump > _SLACK_SECONDS
        yield packet, jump if is_loss else 0


def _decode_bare(track: Any) -> Iterator[Any]:
    """Decodes an MP3 or AAC stream, and passes over whatever lies between its frames."""
    import av

    header = b""
    for packet in track.container.demux(track):
        try:
            yield from packet.decode()
            header = bytes(packet)[:_HEADER_BYTES]
        except av.FFmpegError:
            if frame := _frame_after_filler(bytes(packet), header):
                with suppress(av.FFmpegError):
                    yield from track.decode(av.Packet(frame))


def _frame_after_filler(packet: bytes, earlier_header: bytes) -> bytes | None:
    """Finds a frame of the stream's format in a packet. FFmpeg joins stray bytes to the frame that follows them."""
    start = packet.find(earlier_header[:2], -_LONGEST_MPEG_FRAME)
    header = packet[start : start + _HEADER_BYTES]
    if start < 0 or (int.from_bytes(header) ^ int.from_bytes(earlier_header)) & _FORMAT_BITS:
        return None
    return packet[start:]


def _seconds_of(packet: Any) -> float:
    """Returns the duration that a packet claims, within reason. A sloppy last one can claim hours."""
    return min(float((packet.duration or 0) * packet.time_base), _LONGEST_PACKET_SECONDS)


def too_long(max_seconds: int, field: str) -> InputError:
    return InputError(f"{field} is longer than max_audio_seconds, which is {max_seconds}.", field)
