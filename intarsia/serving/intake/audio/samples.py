"""Makes mono float32 samples at one rate of files and arrays. PyAV decodes and resamples."""

import io
import os
import threading
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
from jaxtyping import Float

from intarsia.formats.types import is_float
from intarsia.serving.errors import InputError
from intarsia.serving.intake.audio.inputs import Waveform

Samples = Float[np.ndarray, " samples"]

_FORMAT_NAMES = "WAV, FLAC, MP3, Ogg, M4A, WebM, AAC, AIFF or CAF"
_OPTIONS = {
    # FFmpeg reads more formats, but some of them are playlists, which would make it open other files and URLs.
    "format_whitelist": "wav,flac,mp3,ogg,mov,matroska,aac,aiff,caf",
    "protocol_whitelist": "none",
    # Searching a WAV file's samples for another codec would take as long as decoding them.
    "max_probe_packets": "1",
}
_MOST_PACKETS_PER_SECOND = 400  # Opus at its finest
_SLACK_SECONDS = 0.25  # codecs pad a clip at both ends
_UNKNOWN_WAV_SIZE = 0x7FFF0000  # a program that streams a WAV file declares at least this, or 0
_SAMPLES_AT_ONCE = 2**16
_LOUDEST = 16.0  # of floats, whose full scale is 1

# An hour of silence takes a few kilobytes in a file, so the size of requests does not bound this work.
turn_to_decode = threading.BoundedSemaphore(os.cpu_count() or 1)


def to_samples(clip: bytes | Waveform, rate: int, max_seconds: int, field: str) -> Samples:
    with turn_to_decode:
        if isinstance(clip, bytes):
            samples = _from_file(clip, rate, max_seconds, field)
        else:
            samples = _from_waveform(clip, rate, max_seconds, field)
    if not len(samples):
        raise InputError(f"{field} has no samples.", field)
    if not np.abs(samples).max() <= _LOUDEST:
        raise InputError(f"{field} has NaN, or floats far outside -1 to 1; expected integers, or such floats.", field)
    return samples


def _from_file(data: bytes, rate: int, max_seconds: int, field: str) -> Samples:
    import av

    try:
        container = av.open(io.BytesIO(data), options=_OPTIONS, metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError):
        raise InputError(f"{field} is damaged, or no audio file; expected {_FORMAT_NAMES}.", field) from None
    with container:
        if not container.streams.audio:
            raise InputError(f"{field} has no audio track.", field)
        try:
            packets = _read_packets(container, max_seconds, field)
            _check_complete(data, container, packets, field)
            if container.format.name == "mp3":  # files that were joined have tags between their frames
                packets = [packet for packet in packets if not bytes(packet).startswith((b"ID3", b"TAG"))]
            frames = (frame for packet in packets for frame in packet.decode())
            return _resampled(_within(frames, max_seconds, field), rate)
        except InputError:
            raise
        except (av.FFmpegError, OSError, ValueError) as error:
            raise InputError(f"{field} is a damaged audio file ({type(error).__name__}).", field) from None


def _read_packets(container: Any, max_seconds: int, field: str) -> list[Any]:
    """Measures the clip without decoding it. Its header is no help, since a browser's recording gives no duration."""
    stream = container.streams.audio[0]
    most_ticks = int((max_seconds + _SLACK_SECONDS) / stream.time_base)
    packets = []
    ticks = 0
    for packet in container.demux(stream):
        packets.append(packet)
        ticks += min(packet.duration or 0, int(1 / stream.time_base))  # a sloppy last one can claim hours
        if ticks > most_ticks or len(packets) > max_seconds * _MOST_PACKETS_PER_SECOND:
            raise _too_long(max_seconds, field)
    return packets


def _check_complete(data: bytes, container: Any, packets: list[Any], field: str) -> None:
    """FFmpeg passes over what is missing or garbled without a word."""
    stream = container.streams.audio[0]
    if container.format.name == "wav":
        declared_bytes = int.from_bytes(data[4:8], "little")
        is_complete = not len(data) < declared_bytes < _UNKNOWN_WAV_SIZE
    else:
        durations = [packet.duration for packet in packets if packet.size]
        seconds = float(sum(filter(None, durations)) * stream.time_base)
        is_complete = not all(durations) or 0.98 * _declared_seconds(container) <= seconds + _SLACK_SECONDS
    if not is_complete:
        raise InputError(f"{field} is a damaged audio file: it holds less than its header says.", field)


def _declared_seconds(container: Any) -> float:
    """0 if the file does not say."""
    stream = container.streams.audio[0]
    if not stream.duration:
        return (container.duration or 0) / 1e6 if len(container.streams) == 1 else 0
    seconds = float(stream.duration * stream.time_base)
    # Where these do not say, FFmpeg guesses from their size and first bit rate, which may be far too long.
    is_guess = container.format.name in ("mp3", "aac") and 0.98 * seconds * (stream.bit_rate or 0) / 8 <= container.size
    return 0 if is_guess else seconds


def _within(frames: Iterable[Any], max_seconds: int, field: str) -> Iterator[Any]:
    """For a file whose packets understate their durations."""
    seconds = 0.0
    for frame in frames:
        seconds += frame.samples / max(frame.rate, 1)
        if seconds > max_seconds + _SLACK_SECONDS:
            raise _too_long(max_seconds, field)
        yield frame


def _from_waveform(waveform: Waveform, rate: int, max_seconds: int, field: str) -> Samples:
    own_rate = waveform.rate or rate
    if len(waveform.samples) > max_seconds * own_rate:
        raise _too_long(max_seconds, field)
    if not waveform.samples.size:
        return np.zeros(0, np.float32)
    mono = _as_floats(waveform.samples, field).mean(1)
    if own_rate == rate:
        return mono
    starts = range(0, len(mono), _SAMPLES_AT_ONCE)
    return _resampled((_frame_of(mono[start : start + _SAMPLES_AT_ONCE], own_rate) for start in starts), rate)


def _as_floats(samples: np.ndarray, field: str) -> np.ndarray:
    """Integers span their type's range, but for Python's own, which are taken to have 16 bits."""
    if is_float(samples.dtype):
        return samples.astype(np.float32)
    if samples.dtype.kind not in "iu":
        raise InputError(f"{field} has the element type {samples.dtype.name}; expected integers or floats.", field)
    half_range = 2.0 ** (15 if samples.itemsize == 8 else 8 * samples.itemsize - 1)
    silence = half_range if samples.dtype.kind == "u" else 0
    return (samples.astype(np.float32) - silence) / half_range


def _frame_of(mono: Samples, rate: int) -> Any:
    import av

    frame = av.AudioFrame.from_ndarray(mono[None], format="flt", layout="mono")
    frame.rate = rate
    return frame


def _resampled(frames: Iterable[Any], rate: int) -> Samples:
    """The channels are averaged here, since FFmpeg's own mix is louder than either."""
    import av

    resampler = av.AudioResampler("flt", rate=rate, frame_size=_SAMPLES_AT_ONCE)
    stretches = [np.zeros(0, np.float32)]
    for frame in chain(frames, [None]):  # None flushes it
        for resampled in resampler.resample(frame):
            stretches.append(resampled.to_ndarray().reshape(resampled.samples, -1).mean(1))
    return np.concatenate(stretches)


def _too_long(max_seconds: int, field: str) -> InputError:
    return InputError(f"{field} is longer than max_audio_seconds, which is {max_seconds}.", field)
