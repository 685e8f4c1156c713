"""The bodies of the routes that change what is served: adapters, soft prompts and weights."""

from abc import abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from pydantic import BaseModel, Field

from intarsia.server.protocol import schemas
from intarsia.server.protocol.base import RequestBody, Tensor
from intarsia.server.settings import Settings
from intarsia.serving.inputs.tensors.conversion import to_array
from intarsia.serving.service import Service
from intarsia.serving.types.errors import InputError

_Admit = Callable[[int], None]
_NAME: Any = Field(min_length=1, max_length=256)
NO_NCCL = (
    "Whole weights cannot be sent over NCCL. Train an adapter, or save the weights to a folder and name that to "
    "/update_weights_from_disk."
)


class ChangeRequest(RequestBody):
    """A request that changes the server for all its clients."""

    needs: ClassVar[str] = "allow_runtime_lora_updating"  # This names the setting that allows the request.
    response_type: ClassVar[type[BaseModel] | None] = None  # None stands for text.

    @abstractmethod
    def apply(self, service: Service, settings: Settings, admit: _Admit) -> str | dict[str, Any]:
        """Makes the change and returns the response. `admit` is told the bytes that are to be held, and may raise."""


class LoadAdapterRequest(ChangeRequest):
    lora_name: str = _NAME
    lora_path: str = Field(min_length=1, description="A PEFT folder on the server's disk, or its name on the hub.")
    load_inplace: bool = False

    def apply(self, service: Service, settings: Settings, admit: _Admit) -> str:
        if self.lora_name in settings.served_model_name:
            raise InputError("lora_name is a name of the model itself.", "lora_name")
        service.adapters.load(self.lora_name, self.lora_path, None, self.load_inplace, admit)
        # These are vLLM's words, which clients look for.
        return f"Success: LoRA adapter '{self.lora_name}' added successfully."


class PrimeLoadAdapterRequest(LoadAdapterRequest):
    """prime-rl gives one name to the adapters of all its steps."""

    response_type = schemas.Status
    load_inplace: bool = True

    def apply(self, service: Service, settings: Settings, admit: _Admit) -> Any:
        super().apply(service, settings, admit)
        return {"status": "ok"}


class UnloadAdapterRequest(ChangeRequest):
    lora_name: str = _NAME
    lora_int_id: int | None = Field(None, description="Accepted for vLLM's sake. The name decides.")

    def apply(self, service: Service, settings: Settings, admit: _Admit) -> str:
        service.adapters.unload(self.lora_name)
        return f"Success: LoRA adapter '{self.lora_name}' removed successfully."


class LoadSoftPromptRequest(ChangeRequest):
    """A request to load a soft prompt has `path` or `data`."""

    name: str = _NAME
    path: str | None = Field(None, description="A tensor file or a PEFT folder on the server's disk.")
    data: Tensor | None = Field(None, description="The base64 of a tensor file of (rows, hidden).")
    load_inplace: bool = False

    def apply(self, service: Service, settings: Settings, admit: _Admit) -> str:
        if bool(self.path) == (self.data is not None):
            raise InputError("Exactly one of path and data must be given.", "data")
        service.soft_prompts.load(self.name, self.path or to_array(self.data, "data"), self.load_inplace, admit)
        return f"Success: soft prompt '{self.name}' added successfully."


class UnloadSoftPromptRequest(ChangeRequest):
    name: str = _NAME

    def apply(self, service: Service, settings: Settings, admit: _Admit) -> str:
        service.soft_prompts.unload(self.name)
        return f"Success: soft prompt '{self.name}' removed successfully."


class UpdateWeightsRequest(ChangeRequest):
    needs: ClassVar[str] = "server_dev_mode"
    response_type = schemas.Updated

    model_path: str = Field(min_length=1, description="A folder on the server's disk.")
    encoder: str | None = Field(None, description="The name of an encoder, to update that and not the model.")
    hook: str | None = Field(None, description="The name of a hook, likewise. The path may then be a file.")
    flush_cache: bool = Field(True, description="Accepted for SGLang's sake. The caches are always emptied.")

    def apply(self, service: Service, settings: Settings, admit: _Admit) -> dict[str, Any]:
        # An absolute path is never taken for a name on the hub.
        service.update_weights(Path(self.model_path).expanduser().absolute(), self.encoder, self.hook)
        return {"success": True, "message": "The weights have been updated."}


class PrimeUpdateWeightsRequest(ChangeRequest):
    needs: ClassVar[str] = "server_dev_mode"
    response_type = schemas.Status

    weight_dir: str | None = Field(None, description="A folder on the server's disk.")
    update_info: Any = Field(None, description="Is refused, since it announces weights that come over NCCL.")

    def apply(self, service: Service, settings: Settings, admit: _Admit) -> dict[str, Any]:
        if self.update_info is not None:
            raise InputError(NO_NCCL, "update_info")
        if not self.weight_dir:
            raise InputError(f"weight_dir must name a folder. {NO_NCCL}", "weight_dir")
        UpdateWeightsRequest.model_construct(model_path=self.weight_dir).apply(service, settings, admit)
        return {"status": "ok"}
