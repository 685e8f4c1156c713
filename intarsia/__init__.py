"""LLM serving on JAX in which embedding rows are as ordinary as tokens.

The names in `__all__`, `TableStage`, `intarsia.client` and `intarsia.ray` are the whole Python interface. Other
submodules are internal and change without notice.
"""

import importlib
from typing import TYPE_CHECKING, Any

# First, so that the compile cache's key is of the source as it was when the import began.
importlib.import_module("intarsia.compile_cache.source")

if TYPE_CHECKING:
    from intarsia.model.training import load_differentiable
    from intarsia.serving.api.async_llm import AsyncEngineArgs, AsyncLLM
    from intarsia.serving.api.llm import LLM
    from intarsia.serving.api.pooling import EmbeddingRequestOutput
    from intarsia.serving.api.tables.stage import TableStage as TableStage
    from intarsia.serving.errors import EngineStoppedError, InputError
    from intarsia.serving.intake.adapters import LoRARequest
    from intarsia.serving.intake.images.rows import ImageRows
    from intarsia.serving.intake.own_encoder import Encoder
    from intarsia.serving.outputs import CompletionOutput, Logprob, RequestOutput
    from intarsia.serving.prompt_types import EmbedsPrompt, TextPrompt, TokensPrompt
    from intarsia.serving.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "CompletionOutput",
    "EmbeddingRequestOutput",
    "EmbedsPrompt",
    "Encoder",
    "EngineStoppedError",
    "ImageRows",
    "InputError",
    "LoRARequest",
    "Logprob",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "load_differentiable",
]

_LIGHT = (
    "errors",
    "outputs",
    "sampling_params",
    "prompt_types",
    "intake.images.rows",
    "intake.adapters",
    "api.pooling",
)
_HEAVY = ("intake.own_encoder", "api.llm", "api.async_llm")
_HOMES = (*(f"serving.{home}" for home in (*_LIGHT, *_HEAVY)), "model.training")


def __getattr__(name: str) -> Any:
    # Lazy, so that a client can import the light names without waiting for JAX.
    if name == "TableStage":  # not in __all__, since `import *` should not need pyarrow
        return importlib.import_module("intarsia.serving.api.tables.stage").TableStage
    if name in __all__:
        for home in _HOMES:
            if hasattr(module := importlib.import_module(f"intarsia.{home}"), name):
                return getattr(module, name)
    raise AttributeError(f"module 'intarsia' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "TableStage", "__version__"]
