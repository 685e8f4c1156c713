"""OpenVINO GenAI, in an environment of its own, since it pins an older transformers.

It sends usage statistics, so both its export and its engine run where there is no network. It takes no rows.
"""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.engines import Drafting, Prompts

_ROOT = Path(__file__).parents[1]
_OFFLINE = _ROOT / ".ci/offline"
_BIN = Path(os.environ.get("OPENVINO_VENV", _ROOT / ".venv-openvino"), "bin")


class OpenVino:
    def __init__(self, model: str, kind: str, pipeline: str, drafting: Drafting | None = None) -> None:
        exported = _export(_folder_of(model), kind)
        worker = [_OFFLINE, _BIN / "python", _ROOT / "benchmarks/openvino_worker.py", exported, pipeline]
        if drafting:
            worker += [_export(_folder_of(drafting.model), kind), str(drafting.count)]
        self._worker = subprocess.Popen(worker, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def generate(self, prompts: Prompts, count: int) -> tuple[list[list[int]], float]:
        tokens, first = self._ask("generate", prompts.ids.tolist(), count)
        return tokens, first

    def logits(self, ids: list[int]) -> np.ndarray:
        return np.load(self._ask("logits", ids[:-1]))

    def _ask(self, *call: object) -> Any:
        print(json.dumps(call), file=self._worker.stdin, flush=True)
        return json.loads(self._worker.stdout.readline())


def _export(folder: str, kind: str) -> Path:
    """It takes a minute, so the result is kept."""
    place = _ROOT / "build/openvino" / f"{Path(folder).name}-{Path(folder, 'config.json').stat().st_mtime_ns}-{kind}"
    if not place.exists():
        draft = place.with_name(f"{place.name}-draft")
        options = ["--task", "text-generation-with-past", "--weight-format", kind]
        command = [_OFFLINE, _BIN / "optimum-cli", "export", "openvino", "-m", folder, *options, draft]
        export = subprocess.run(command, capture_output=True, text=True)
        if export.returncode:
            raise RuntimeError(f"OpenVINO could not export {folder}: {export.stderr[-2000:]}")
        draft.rename(place)
    return place


def _folder_of(model: str) -> str:
    from huggingface_hub import snapshot_download

    if Path(model).is_dir():
        return model
    return snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.safetensors"])
