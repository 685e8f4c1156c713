"""Against the hub client's own cache, and stand-ins for the hub."""

import json
import shutil
import socket
import subprocess
import sys
from types import SimpleNamespace

import huggingface_hub
import peft
import pytest
import transformers
from huggingface_hub import constants

from intarsia.model.loading.checkpoint import Checkpoint
from intarsia.serving.tokenizer import Tokenizer
from tests.support.adapted import save_adapter

COMMIT = "a" * 40


def cached_copy(source, cache, name):
    repository = cache / f"models--{name.replace('/', '--')}"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(COMMIT)
    return shutil.copytree(source, repository / "snapshots" / COMMIT)


@pytest.fixture
def snapshot(folder_of, tmp_path):
    return cached_copy(folder_of("llama"), tmp_path, "someone/tiny")


@pytest.fixture
def hub(monkeypatch):
    """Lists `hub.files`, gives `hub.folder` for any download, and keeps what was asked for."""
    hub = SimpleNamespace(files=[], folder=None, asked=[], failure=None)

    def model_info(*_, **__):
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in hub.files])

    def snapshot_download(name, **options):
        hub.asked.append(SimpleNamespace(**options))
        if hub.failure:
            raise hub.failure
        return hub.folder

    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return hub


def test_a_hub_that_never_answers_leaves_the_cached_model_usable(snapshot, tmp_path, monkeypatch, caplog):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        api = huggingface_hub.HfApi(f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setattr(huggingface_hub, "model_info", api.model_info)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
        assert Checkpoint("someone/tiny", download_dir=str(tmp_path)).small_files() == snapshot
        assert "Using the cached files of someone/tiny" in caplog.text
        with pytest.raises(ValueError, match="not in the hub's cache.*connection"):
            Checkpoint("someone/other", download_dir=str(tmp_path)).small_files()


def test_a_bug_is_not_taken_for_being_offline(snapshot, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "model_info", None)
    with pytest.raises(TypeError):
        Checkpoint("someone/tiny", download_dir=str(tmp_path)).small_files()


def test_a_process_that_has_imported_nothing_else_asks_the_hub():
    script = """
import huggingface_hub, sys
huggingface_hub.model_info = lambda *_, **__: sys.exit("asked")
from intarsia.model.loading.checkpoint import Checkpoint
Checkpoint("someone/tiny").small_files()
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr == "asked\n"


def test_only_the_needed_files_are_asked_for_and_all_of_one_commit(hub, snapshot):
    small = ["additional_chat_templates/tool_use.jinja", "config.json", "generation_config.json"]
    unneeded = ["onnx/config.json", "pytorch_model.bin", "model.safetensors.index.json", "consolidated.safetensors"]
    hub.files = [*small, *unneeded, "model.safetensors"]
    hub.folder = snapshot
    checkpoint = Checkpoint("someone/tiny")
    folder = checkpoint.small_files()
    hub.failure = ConnectionError("the peer closed the connection")
    with pytest.raises(ValueError, match="run this again to resume it. the peer closed"):
        checkpoint.tensor_reader(folder)
    asked = [(one.revision, one.allow_patterns) for one in hub.asked]
    assert asked == [(None, small), (COMMIT, ["model.safetensors"])]


def test_a_soft_prompt_is_fetched_with_the_models_token_and_folder(hub, start, folder_of, tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    save_adapter(folder_of("llama"), tmp_path, config)
    hub.files = ["adapter_config.json", "adapter_model.safetensors"]
    hub.folder = tmp_path
    start(soft_prompts={"soft": "someone/soft"}, hf_token="secret", download_dir="there")
    assert [(one.token, one.cache_dir) for one in hub.asked] == [("secret", "there")] * 2


@pytest.mark.parametrize("name", ["deepseek-ai/DeepSeek-R1-Distill-Llama-8B", "someone/tiny"])
def test_the_tokenizer_is_the_one_that_transformers_gives_for_the_name(folder_of, tmp_path, name):
    """DeepSeek's distils have a byte-level tokenizer, and name the class of a SentencePiece one."""
    folder = cached_copy(folder_of("llama"), tmp_path, name)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"tokenizer_class": "LlamaTokenizerFast"}))
    theirs = transformers.AutoTokenizer.from_pretrained(name, cache_dir=tmp_path, local_files_only=True)
    ours = Tokenizer(folder, name)
    assert ours.for_users.name_or_path == name
    assert ours.encode("a b c") == theirs.encode("a b c")
