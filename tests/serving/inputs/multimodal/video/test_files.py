"""Files as phones, screen recorders and converters save them give the frames that a player would show."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest

from intarsia import InputError
from intarsia.serving.inputs.multimodal.audio.files import AudioFile
from intarsia.serving.inputs.multimodal.video import files
from intarsia.serving.inputs.multimodal.video.files import VideoFile
from tests.support.video_files import moving, read, write

FRAMES = moving(90)
LOSSLESS = {"codec": "libx264rgb", "pixels": "rgb24", "coding": {"qp": "0", "g": "8"}}
SOME = np.array([0, 1, 17, 18, 18, 47, 48, 71, 89])


def opened(file, max_seconds=100):
    return VideoFile(io.BytesIO(file), max_seconds, "clip")


def shown(file, indices=None):
    video = opened(file)
    return np.stack(list(video.pictures(np.arange(video.timeline.frames) if indices is None else indices)))


@pytest.mark.parametrize(
    "how",
    [
        {"coding": {"g": "12", "bf": "3", "b_strategy": "0"}},
        {"coding": {"x264-params": "keyint=12:open-gop=1:bframes=3:b-adapt=0:scenecut=0"}},
        {"muxing": {"movflags": "frag_keyframe+empty_moov"}, "coding": {"g": "12"}, "is_live": True},
        {"container": "mov", "codec": "libx265", "coding": {"x265-params": "keyint=12:log-level=0:pools=none"}},
        {"container": "mov", "codec": "libx265", "pixels": "yuv420p10le", "coding": {"x265-params": "log-level=0"}},
        {"container": "webm", "codec": "libvpx", "coding": {"g": "12"}, "is_live": True},
        {"container": "webm", "codec": "libvpx-vp9", "coding": {"g": "12", "cpu-used": "8"}},
        {"container": "matroska", "coding": {"g": "12"}, "fps": "30000/1001"},
        {"container": "mpegts", "coding": {"g": "12"}},
        {"container": "flv", "coding": {"g": "12"}},
        {"container": "avi", "coding": {"g": "12"}},
        {"container": "avi", "codec": "mpeg4", "coding": {"bf": "2"}},
        {"container": "avi", "codec": "mjpeg", "pixels": "yuvj420p"},
        {"container": "mpeg", "codec": "mpeg2video", "fps": 25, "coding": {"bf": "2"}},
        {"container": "asf", "codec": "wmv2"},
        {"container": "gif", "codec": "gif", "pixels": "rgb8"},
    ],
    ids=str,
)
def test_picked_frames_are_those_of_decoding_the_whole_file(how):
    file = write(moving(90, 128, 128), **how)  # On much smaller frames, x265's encoder writes past its buffers.
    fps = float(Fraction(how.get("fps", 10)))
    assert opened(file).timeline == pytest.approx((90, fps, 90 / fps), rel=1e-4)
    np.testing.assert_array_equal(shown(file, SOME), read(file)[SOME])


def test_only_the_packets_from_the_nearest_key_frames_are_decoded(monkeypatch):
    file = write(FRAMES, coding={"x264-params": "keyint=10:scenecut=0:bframes=0"})
    monkeypatch.setattr(files, "_MAX_DECODED_PIXELS", (3 + 5) * 48 * 32)
    np.testing.assert_array_equal(shown(file, np.array([12, 84])), read(file)[[12, 84]])
    with pytest.raises(InputError, match="would decode over"):
        shown(file, np.array([12, 85]))


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_a_turned_or_mirrored_recording_is_upright(degrees, is_mirrored):
    # A player turns the stored frames counterclockwise, and then mirrors them.
    stored = np.rot90(FRAMES[:3, :, ::-1] if is_mirrored else FRAMES[:3], -degrees // 90, (1, 2))
    np.testing.assert_array_equal(shown(write(stored, **LOSSLESS, turn=(degrees, is_mirrored))), FRAMES[:3])


def test_pixels_that_are_not_square_are_made_so():
    assert shown(write(FRAMES[:2], stretch=Fraction(2))).shape == (2, 16, 48, 3)


@pytest.mark.parametrize("how", [{}, {"container": "matroska", "is_live": True}], ids=str)
def test_a_variable_rate_gives_what_the_same_recording_at_a_constant_one_would(how):
    """A screen recorder writes a frame only when something moves."""
    seconds = [0, 0.1, 0.2, 0.3, 4.0, 4.1, 4.2, 9.5, 12]
    variable = write(FRAMES[:8], **LOSSLESS, seconds=seconds, **how)
    constant = np.repeat(FRAMES[:8], np.round(np.diff(seconds) * 10).astype(int), 0)
    assert opened(variable).timeline == (120, 10, 12)
    np.testing.assert_array_equal(shown(variable), constant)


def test_frames_that_a_phone_has_trimmed_away_are_not_shown():
    np.testing.assert_array_equal(shown(write(FRAMES[:20], **LOSSLESS, trimmed=5)), FRAMES[5:20])


def test_a_capture_that_begins_between_key_frames_starts_at_the_next():
    whole = write(FRAMES, "mpegts", coding={"x264-params": "keyint=10:scenecut=0:repeat-headers=1"})
    late = whole[len(whole) // 188 // 3 * 188 :]
    frames = shown(late)
    assert len(frames) in (50, 60)
    np.testing.assert_array_equal(frames, read(whole)[-len(frames) :])


def sound_alone():
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as output:
        track = output.add_stream("aac", rate=8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 4000), np.float32), "fltp", "mono")
        frame.rate = 8000
        output.mux(track.encode(frame) + track.encode())
    return file.getvalue()


def garbled():
    file = bytearray(write(FRAMES))
    file[1200:4000] = np.random.default_rng(0).bytes(2800)
    return bytes(file)


def cut_off(tmp_path):
    with (
        av.open(io.BytesIO(write(FRAMES))) as source,
        av.open(tmp_path / "a.mp4", "w", options={"movflags": "faststart"}) as output,
    ):
        track = output.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size:
                packet.stream = track
                output.mux(packet)
    file = (tmp_path / "a.mp4").read_bytes()
    return file[: len(file) * 2 // 3]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda _: b"", "no video file"),
        (lambda _: b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.ts\n#EXT-X-ENDLIST\n", "no video file"),
        (lambda _: write(FRAMES)[:3000], "no video file"),
        (lambda _: sound_alone(), "no video track"),
        (lambda _: garbled(), "damaged"),
        (cut_off, "is cut off: it lists 9.0 seconds"),
        (lambda _: write(FRAMES[:2], seconds=[0, 5000, 5001]), "longer than max_video_seconds, which is 100"),
        (lambda _: write(FRAMES[:2], seconds=[0, 1, 5000]), "longer than max_video_seconds, which is 100"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(make, message, tmp_path):
    with pytest.raises(InputError, match=message):
        shown(make(tmp_path))


@pytest.mark.parametrize("reader", [opened, lambda file: AudioFile(file, 100, "clip").measure()])
def test_a_header_that_lists_millions_of_samples_is_refused_before_ffmpeg_indexes_them(reader, monkeypatch):
    file = bytearray(write(FRAMES[:4]))
    table = file.find(b"stsz") + 8
    file[table : table + 8] = (1).to_bytes(4) + (80_000_000).to_bytes(4)
    monkeypatch.delattr(av, "open")
    with pytest.raises(InputError, match="lists 80000000 samples"):
        reader(bytes(file))


def test_enormous_frames_are_refused_before_any_is_decoded():
    file = write(FRAMES[:2], "gif", "gif", pixels="rgb8")
    with pytest.raises(InputError, match="frames of over 35651584 pixels|no video file"):
        opened(file[:6] + b"\x00\x40\x00\x40" + file[10:])
