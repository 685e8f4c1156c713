"""Lists a video track's packets without decoding them, and works out from those which frame shows at which time."""

from array import array
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from intarsia.model.modalities.video import Indices, Timeline
from intarsia.serving.thread_pools.sized import with_pauses
from intarsia.serving.types.errors import InputError

_HIGHEST_FPS = 240
_HIGHEST_VARIABLE_FPS = 120
_USUAL_FPS = 25  # FFmpeg too assumes this of a track that gives no times.
# In these containers a packet has the time at which its frame is shown. In others, only the frames' order is sure.
_WITH_TRUE_TIMES = ("mov", "matroska", "flv", "mpegts")
_SLACK_SECONDS = 1


@dataclass(frozen=True)
class Packets:
    """Has an entry for each packet in the order of the file, and one for each frame in the order of showing."""

    stamps: Int[np.ndarray, " packets"] | None  # If this is None, a frame can be found only by counting.
    is_key: Bool[np.ndarray, " packets"]
    packet_of_frame: Int[np.ndarray, " frames"]
    seconds: Float[np.ndarray, " frames"]  # They count from the first frame.
    timeline: Timeline

    @classmethod
    def of(cls, track: Any, max_seconds: int, field: str) -> "Packets":
        """Reads the whole track. Headers are not believed, since a recorder writes its own before the frames."""
        stamps, is_key, is_shown, lengths = _read(track, max_seconds, field)
        if not is_key.any():
            raise InputError(f"{field} has no frame that can be decoded.", field)
        is_timed = not np.isnan(stamps).any() and len(np.unique(stamps)) == len(stamps)
        has_true_times = is_timed and _container_of(track) in _WITH_TRUE_TIMES
        first_key = int(is_key.argmax())
        is_shown[:first_key] = False
        if has_true_times:
            is_shown &= stamps >= stamps[first_key]
        shown = np.flatnonzero(is_shown)
        if not len(shown):
            raise InputError(f"{field} has no frame that is shown.", field)

        fps = float(track.average_rate or 0)
        if is_timed:
            shown = shown[np.argsort(stamps[shown])]
            seconds = (stamps[shown] - stamps[shown[0]]) * float(track.time_base)
        else:
            fps = fps or _USUAL_FPS
            seconds = np.arange(len(shown)) / fps
        timeline = _timeline(seconds, fps, last_length=float(lengths[shown[-1]] * track.time_base))
        _check_length(timeline.duration, max_seconds, field)
        _check_is_whole(track, timeline, field)
        return cls(stamps.astype(np.int64) if has_true_times else None, is_key, shown, seconds, timeline)

    def frames_at(self, indices: Indices) -> Indices:
        """Returns the frame that is on the screen in the middle of each of these steps of the timeline."""
        return np.searchsorted(self.seconds, (indices + 0.5) / self.timeline.fps) - 1

    def runs_for(self, frames: Indices) -> list[range]:
        """Returns the runs of packets that must be decoded to get these frames. Each begins with a key frame."""
        keys = np.flatnonzero(self.is_key)
        if self.stamps is None:
            return [range(keys[0], len(self.is_key))]
        keys = keys[np.argsort(self.stamps[keys])]
        lasts = self.packet_of_frame[frames]
        firsts = keys[np.searchsorted(self.stamps[keys], self.stamps[lasts], "right") - 1]
        runs: list[range] = []
        for first, last in sorted(zip(firsts.tolist(), lasts.tolist(), strict=True)):
            if runs and first <= runs[-1].stop:
                runs[-1] = range(runs[-1].start, max(last + 1, runs[-1].stop))
            else:
                runs.append(range(first, last + 1))
        return runs


def with_content(track: Any) -> Any:
    """Yields the track's packets, without the empty ones that mark a dropped frame or the end."""
    return (packet for packet in with_pauses(track.container.demux(track)) if packet.size)


def _read(track: Any, max_seconds: int, field: str) -> tuple[np.ndarray, ...]:
    """Returns each packet's time stamp or NaN, whether it is a key frame, whether it is shown, and its length."""
    has_true_times = _container_of(track) in _WITH_TRUE_TIMES
    entries = array("d")
    start = None
    for count, packet in enumerate(with_content(track)):
        stamp = packet.pts if has_true_times else packet.dts
        entries.extend(
            (np.nan if stamp is None else stamp, packet.is_keyframe, not packet.is_discard, packet.duration or 0)
        )
        _check_length(count / _HIGHEST_FPS, max_seconds, field)
        if stamp is not None and not packet.is_discard:
            start = stamp if start is None else start
            _check_length((stamp - start) * float(track.time_base), max_seconds, field)
    stamps, is_key, is_shown, lengths = np.asarray(entries).reshape(-1, 4).T
    return stamps, is_key.astype(bool), is_shown.astype(bool), lengths


def _timeline(seconds: Float[np.ndarray, " frames"], claimed_fps: float, last_length: float) -> Timeline:
    """Describes the video at a constant rate. One whose rate varies gets the rate of its busy stretches."""
    count = len(seconds)
    is_steady = claimed_fps > 0 and np.abs(seconds * claimed_fps - np.arange(count)).max() < 0.5
    if is_steady and last_length * claimed_fps < 1.5:
        return Timeline(count, claimed_fps, count / claimed_fps)
    short_gap = float(np.quantile(np.diff(seconds), 0.1)) if count > 1 else 1 / _USUAL_FPS
    fps = min(max(round(1 / short_gap), 1), _HIGHEST_VARIABLE_FPS)
    frames = round(seconds[-1] * fps) + max(round(last_length * fps), 1)
    return Timeline(frames, float(fps), frames / fps)


def _container_of(track: Any) -> str:
    return track.container.format.name.partition(",")[0]


def _check_length(seconds: float, max_seconds: int, field: str) -> None:
    if seconds > max_seconds + _SLACK_SECONDS:
        raise InputError(f"{field} is longer than max_video_seconds, which is {max_seconds}.", field)


def _check_is_whole(track: Any, timeline: Timeline, field: str) -> None:
    """Refuses an MP4 file that ends before its table of frames does, as an interrupted download would."""
    if _container_of(track) != "mov" or not track.duration or not track.frames:
        return
    listed = float(track.duration * track.time_base)
    if timeline.duration < listed - _SLACK_SECONDS:
        raise InputError(f"{field} is cut off: it lists {listed:.1f} seconds, and has {timeline.duration:.1f}.", field)
