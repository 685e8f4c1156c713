"""Each published config under HUB gives transformers' model, or is refused for a known reason."""

import os
import re
from pathlib import Path

import pytest
from huggingface_hub import constants

from intarsia.model.config.hf_config import read_config
from intarsia.model.loading.checkpoint import Checkpoint
from tests.support.same_model import assert_same_model

pytestmark = pytest.mark.hub

KNOWN_REASONS = {
    "a model type that we lack": r"The (architecture|model_type) \S+ is not supported",
    "integers of another width than 4": r"names (gptq with bits=\d|compressed-tensors' int8 weights by \w+),",
    "MLX's own format": r"names MLX's affine integers,",
    "its parts are in other repositories, and the test is offline": r"(text|audio)_model_id cannot be loaded",
}


def folders():
    if "HUB" not in os.environ:
        return []
    return sorted(config.parent for config in Path(os.environ["HUB"]).glob("*/config.json"))


@pytest.mark.parametrize("folder", folders(), ids=lambda folder: folder.name)
def test_the_config_gives_transformers_shapes_and_ropes(folder, tmp_path, monkeypatch, record_property):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    checkpoint = Checkpoint(str(folder), download_dir=str(tmp_path))
    try:
        _, spec = read_config(checkpoint.small_files(), {}, checkpoint.links)
    except ValueError as error:
        reasons = [reason for reason, pattern in KNOWN_REASONS.items() if re.search(pattern, str(error))]
        assert reasons, f"It is refused for no known reason: {error}"
        record_property("refused", reasons[0])
    else:
        assert_same_model(spec, folder)
