"""Against the hub client's own cache, and stand-ins for the hub."""

import shutil
import socket
from types import SimpleNamespace

import huggingface_hub
import pytest

from intarsia.model.checkpoint import Checkpoint

COMMIT = "a" * 40


@pytest.fixture
def snapshot(folder_of, tmp_path):
    (refs := tmp_path / "models--someone--tiny/refs").mkdir(parents=True)
    (refs / "main").write_text(COMMIT)
    return shutil.copytree(folder_of("llama"), refs.parent / "snapshots" / COMMIT)


def test_a_hub_that_never_answers_leaves_the_cached_model_usable(snapshot, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        api = huggingface_hub.HfApi(f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setattr(huggingface_hub, "model_info", api.model_info)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
        assert Checkpoint("someone/tiny", download_dir=str(tmp_path)).small_files() == snapshot
        with pytest.raises(ValueError, match="not in the hub's cache.*connection"):
            Checkpoint("someone/other", download_dir=str(tmp_path)).small_files()


def test_only_the_needed_files_are_asked_for_and_all_of_one_commit(snapshot, monkeypatch):
    names = ["config.json", "onnx/config.json", "additional_chat_templates/tool_use.jinja", "model.safetensors"]
    asked, listing = [], SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in names])
    (snapshot / "model.safetensors").unlink()

    def download(name, revision, allow_patterns, **_):
        asked.append((revision, allow_patterns))
        if "model.safetensors" in allow_patterns:
            raise RuntimeError("the peer closed the connection")
        return snapshot

    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: listing)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    checkpoint = Checkpoint("someone/tiny")
    with pytest.raises(ValueError, match="run this again to resume it. the peer closed"):
        checkpoint.tensor_reader(checkpoint.small_files())
    assert asked == [(None, names[::2]), (COMMIT, names[3:])]
