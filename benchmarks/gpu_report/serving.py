"""The stages that time an engine. Each starts one, since compiling takes far longer than measuring."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from benchmarks.gpu_report.engine import GREEDY, TOP_K_AND_TOP_P, MeasuredEngine
from benchmarks.gpu_report.run import Results, Run
from intarsia import LoRARequest

_LORA_RANK = 16


def time_experts(run: Run, results: Results) -> None:
    """It does not compare decode with prefill: 40 such layers of random weights magnify rounding without bound."""
    with MeasuredEngine(run, results, "experts") as engine:
        time_serving(engine)


def time_unrolled(run: Run, results: Results) -> None:
    with MeasuredEngine(run, results, "unrolled") as engine:
        time_serving(engine)


def time_scanned(run: Run, results: Results) -> None:
    with MeasuredEngine(run, results, "scanned") as engine:
        time_serving(engine)


def time_scanned_in_graph(run: Run, results: Results) -> None:
    """Its stage sets the flag that makes the difference, since XLA reads flags once in a process."""
    with MeasuredEngine(run, results, "scanned, WHILE") as engine:
        time_serving(engine)


def time_speculation(run: Run, results: Results) -> None:
    with MeasuredEngine(run, results, "EAGLE-3") as engine:
        engine.time_rounds()


def time_lora(run: Run, results: Results) -> None:
    most_streams = slice(-1, None)
    with MeasuredEngine(run, results, "LoRA", most_streams) as engine, tempfile.TemporaryDirectory() as folder:
        engine.time_host("greedy, no adapter", GREEDY)
        _save_adapter(engine.llm.model_config.hf_config, Path(folder))
        engine.time_host("greedy, one adapter", GREEDY, LoRARequest("random", lora_path=folder))


def time_serving(engine: MeasuredEngine) -> None:
    for streams in engine.streams:
        engine.time_decode(streams)
    engine.time_prefill()
    engine.time_host("greedy", GREEDY)
    engine.time_host("top-k and top-p", TOP_K_AND_TOP_P)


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
