"""Finds the LoRA adapter that a request means, and reads and checks it before the engine sees it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from intarsia.serving.config import EngineConfig
from intarsia.serving.engine.adapter_slots import Adapter
from intarsia.serving.errors import InputError

_KEPT_ON_HOST = 16  # adapters, besides those of `lora_modules`


@dataclass(frozen=True)
class LoRARequest:
    """Names the LoRA adapter to generate with. The engine must have been started with `enable_lora`.

    Equal requests always mean the same weights. After changing an adapter's files, give another `lora_name` or
    `lora_int_id`.

    Attributes:
        lora_name: Any name for the adapter. Without `lora_path`, it must be a key of the engine's `lora_modules`.
        lora_int_id: Tells apart versions of an adapter that have the same name and path.
        lora_path: A PEFT folder, or its name on the hub.
    """

    lora_name: str
    lora_int_id: int = 1
    lora_path: str = ""


class Adapters:
    """Holds the adapters of `lora_modules`, and the most recently used of those that requests gave by path."""

    def __init__(self, options: EngineConfig, read: Callable[[LoRARequest], Adapter]) -> None:
        self.paths = options.lora_modules or {}
        self._is_enabled = options.enable_lora
        loader = _AdapterLoader(read)
        self._load_cached = lru_cache(_KEPT_ON_HOST)(loader.load)
        self._named = {name: loader.load(LoRARequest(name, lora_path=path)) for name, path in self.paths.items()}

    def find(self, request: LoRARequest | None) -> Adapter | None:
        if request is None:
            return None
        if not isinstance(request, LoRARequest):
            raise InputError("lora_request must be one LoRARequest, or one for each prompt.", "lora_request")
        if not self._is_enabled:
            raise InputError("lora_request needs enable_lora.", "lora_request")
        if request.lora_path:
            return self._load_cached(request)
        if request.lora_name not in self._named:
            raise InputError(f"{request.lora_name!r} is not among lora_modules, and has no lora_path.", "lora_request")
        return self._named[request.lora_name]


class _AdapterLoader:
    def __init__(self, read: Callable[[LoRARequest], Adapter]) -> None:
        self._read = read
        self._first_keys: dict[LoRARequest, bytes] = {}

    def load(self, request: LoRARequest) -> Adapter:
        adapter = self._read(request)
        # An adapter that has left the cache is read again, and must then have the same weights.
        first_key = self._first_keys.setdefault(request, adapter.key)
        if adapter.key != first_key:
            raise InputError(
                f"The files of the adapter {request.lora_name!r} have changed since it was first used. "
                "To use the new ones, give another lora_name or lora_int_id.",
                "lora_request",
            )
        return adapter
