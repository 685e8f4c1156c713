"""Checks Gemma 4's audio features at their published sizes, and the configs that are refused."""

import numpy as np
import pytest
import transformers

from intarsia.model.config.hf_config import read_config
from intarsia.model.families.gemma4_features import MagnitudeLogMel
from tests.support.tiny_audio import clip


@pytest.mark.parametrize("options", [{}, {"frame_length_ms": 12.5, "hop_length_ms": 7.0, "sampling_rate": 24000}])
@pytest.mark.parametrize("samples", [160, 161, 480, 481, 400_000])
def test_the_features_match_transformers(options, samples):
    sound = clip(25)[:samples]
    theirs = transformers.Gemma4AudioFeatureExtractor(**options)([sound], pad_to_multiple_of=1024, max_length=409_600)
    expected = theirs["input_features"][0][theirs["input_features_mask"][0]]
    ours = MagnitudeLogMel.of(options, 128)(sound)
    assert ours.shape == expected.shape
    np.testing.assert_allclose(ours, expected, 0, 1e-3)


@pytest.mark.parametrize(("key", "value"), [("preemphasis", 0.97), ("per_bin_mean", [0.5]), ("dither", 1e-4)])
def test_an_option_of_the_extractor_that_we_lack_is_refused(key, value):
    with pytest.raises(ValueError, match=f"sets {key}, which is not supported"):
        MagnitudeLogMel.of({key: value}, 128)


@pytest.mark.parametrize(
    ("key", "value"),
    [("attention_context_right", 2), ("attention_chunk_size", 6), ("attention_invalid_logits_value", -10.0)],
)
def test_attention_that_we_lack_is_refused(tmp_path, key, value):
    transformers.Gemma4Config(audio_config={key: value}).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=key):
        read_config(tmp_path, {})
