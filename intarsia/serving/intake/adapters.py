"""Which LoRA adapter a request means, read and checked before the engine sees it."""

from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

from intarsia.serving.config import EngineConfig
from intarsia.serving.engine.adapter_slots import Adapter
from intarsia.serving.engine.limits import Limits
from intarsia.serving.errors import InputError

if TYPE_CHECKING:
    from intarsia.model.loading.checkpoint import Checkpoint
    from intarsia.model.spec import ModelSpec

_KEPT_ON_HOST = 16


@dataclass(frozen=True)
class LoRARequest:
    """`lora_path` is a PEFT folder or a name on the hub, and may be left out for one of `lora_modules`.

    One request always means the same weights. After changing the files, give another name or `lora_int_id`.
    """

    lora_name: str
    lora_int_id: int = 1
    lora_path: str = ""


class Adapters:
    def __init__(self, options: EngineConfig, checkpoint: "Checkpoint", spec: "ModelSpec", limits: Limits) -> None:
        from intarsia.model.loading.lora import read_adapter

        def read(request: LoRARequest) -> Adapter:
            try:
                files = checkpoint.beside(request.lora_path)
                shards = options.tensor_parallel_size
                adapter = Adapter.of(read_adapter(files, spec, shards, limits.adapter_rank, limits.activation_dtype))
            except (OSError, ValueError) as error:
                raise InputError(f"The adapter {request.lora_name!r} cannot be used. {error}", "lora_request") from None
            if first_keys.setdefault(request, adapter.key) != adapter.key:
                raise InputError(
                    f"The files of the adapter {request.lora_name!r} have changed since it was first used. "
                    "To use the new ones, give another lora_name or lora_int_id.",
                    "lora_request",
                )
            return adapter

        # An adapter that has left the cache is read again, and must then be the same one.
        first_keys: dict[LoRARequest, bytes] = {}
        self._is_enabled = options.enable_lora
        self._read = lru_cache(_KEPT_ON_HOST)(read)
        self.paths = options.lora_modules or {}
        self._named = {name: read(LoRARequest(name, lora_path=path)) for name, path in self.paths.items()}

    def find(self, request: LoRARequest | None) -> Adapter | None:
        if request is None:
            return None
        if not isinstance(request, LoRARequest):
            raise InputError("lora_request must be one LoRARequest, or one for each prompt.", "lora_request")
        if not self._is_enabled:
            raise InputError("lora_request needs enable_lora.", "lora_request")
        if not request.lora_path and request.lora_name not in self._named:
            raise InputError(f"{request.lora_name!r} is not among lora_modules, and has no lora_path.", "lora_request")
        return self._read(request) if request.lora_path else self._named[request.lora_name]
