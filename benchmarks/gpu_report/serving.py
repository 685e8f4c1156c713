"""The stages that time an engine. Each starts one, since compiling takes far longer than measuring."""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from benchmarks.gpu_report.engine import GREEDY, TOP_K_AND_TOP_P, MeasuredEngine
from benchmarks.gpu_report.run import Results, Run
from intarsia import LoRARequest

_LORA_RANK = 16


def time_unrolled(run: Run, results: Results) -> None:
    _time_serving(run, results, "unrolled", unroll_layers=True)


def time_scanned(run: Run, results: Results) -> None:
    _time_serving(run, results, "scanned", unroll_layers=False)


def time_scanned_in_graph(run: Run, results: Results) -> None:
    """Its stage sets the flag that makes the difference, since XLA reads flags once in a process."""
    _time_serving(run, results, "scanned, WHILE", unroll_layers=False)


def time_lora(run: Run, results: Results) -> None:
    # Only steps with the most streams are measured, so the smaller buckets are left out.
    buckets = tuple(size for size in run.sizes.buckets if size >= max(run.sizes.streams))
    engine = MeasuredEngine(run, results, "unrolled, LoRA", buckets, unroll_layers=True, enable_lora=True)
    with engine.llm, tempfile.TemporaryDirectory() as folder:
        engine.time_host("greedy, no adapter", GREEDY)
        _save_adapter(engine.llm.model_config.hf_config, Path(folder))
        engine.time_host("greedy, one adapter", GREEDY, LoRARequest("random", lora_path=folder))
    _fail_if_fallen_back(engine)


def _time_serving(run: Run, results: Results, name: str, unroll_layers: bool) -> None:
    engine = MeasuredEngine(run, results, name, run.sizes.buckets, unroll_layers=unroll_layers)
    with engine.llm:
        for streams in run.sizes.streams:
            engine.time_decode(streams)
        engine.time_prefill()
        engine.time_host("greedy", GREEDY)
        engine.time_host("top-k and top-p", TOP_K_AND_TOP_P)
    _fail_if_fallen_back(engine)


def _fail_if_fallen_back(engine: MeasuredEngine) -> None:
    if engine.backend == "xla":
        sys.exit("Attention fell back to XLA, so these are the figures of the slower back end.")


def _save_adapter(hf_config: Any, folder: Path) -> None:
    """A random one in PEFT's format, on every layer's down projection."""
    random = np.random.default_rng(0)
    shapes = {"A": (_LORA_RANK, hf_config.intermediate_size), "B": (hf_config.hidden_size, _LORA_RANK)}
    tensors = {}
    for layer in range(hf_config.num_hidden_layers):
        for factor, shape in shapes.items():
            name = f"base_model.model.model.layers.{layer}.mlp.down_proj.lora_{factor}.weight"
            tensors[name] = random.normal(0, 0.01, shape).astype(np.float32)
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": _LORA_RANK}))
