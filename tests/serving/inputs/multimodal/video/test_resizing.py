"""Frames are resized to torchvision's very bytes."""

import numpy as np
import pytest

from intarsia.serving.inputs.multimodal.video.resizing import FILTERS, resize
from tests.support import video_processors


@pytest.mark.parametrize("resample", FILTERS)
def test_noise_of_any_shape_gets_the_same_bytes(resample):
    random = np.random.default_rng(resample)
    for height, width, *size in [(30, 40, 30, 17), (30, 40, 9, 40), *random.integers(1, 150, (20, 4)).tolist()]:
        frame = random.integers(0, 256, (height, width, 3), np.uint8)
        np.testing.assert_array_equal(resize(frame, size, resample), video_processors.resized(frame, size, resample))
