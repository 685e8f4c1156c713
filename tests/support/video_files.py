"""Writes video files as cameras, recorders and converters do, and reads them back in the plainest way."""

import io
from fractions import Fraction

import av
import numpy as np
from PIL import Image


def moving(count, width=48, height=32, seed=0):
    """A smooth scene that slides, with a bar as long as the frame's number, so that no two frames are alike."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 6, 3), np.uint8)
    scene = np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))
    frames = np.stack([np.roll(scene, 3 * index, 1) for index in range(count)])
    for index, frame in enumerate(frames):
        frame[:6, : 1 + index % width] = 255
        frame[-6:, : 4 * (index // width)] = 0
    return frames


class _Unseekable(io.BytesIO):
    """A recorder that writes to a pipe cannot go back to fill in the header."""

    def seekable(self):
        return False


def write(frames, container="mp4", codec="libx264", fps=10, seconds=None, **how):
    """`seconds` gives each frame a time of its own, and then the time at which the last one ends."""
    file = _Unseekable() if how.get("is_live") else io.BytesIO()
    with av.open(file, "w", container, options=how.get("muxing", {})) as output:
        track = output.add_stream(codec, rate=Fraction(fps), options=how.get("coding", {}))
        track.height, track.width = frames[0].shape[:2]
        track.pix_fmt = how.get("pixels", "yuv420p")
        if "turn" in how:
            track.set_display_rotation(*how["turn"])
        if "stretch" in how:
            track.codec_context.sample_aspect_ratio = how["stretch"]
        stamps = np.arange(len(frames) + 1) if seconds is None else np.round(np.array(seconds) * fps).astype(int)
        length_at = dict(zip(stamps.tolist(), np.diff(stamps).tolist(), strict=False))
        packets = []
        for stamp, pixels in zip(stamps.tolist(), frames, strict=False):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame.pts, frame.time_base = stamp, 1 / Fraction(fps)
            packets += track.encode(frame)
        for packet in packets + track.encode():
            packet.duration = length_at[packet.pts]
            packet.pts -= how.get("trimmed", 0)
            packet.dts -= how.get("trimmed", 0)
            output.mux(packet)
    return file.getvalue()


def read(file):
    with av.open(io.BytesIO(file)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
