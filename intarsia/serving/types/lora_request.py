"""Defines how a request names a LoRA adapter."""

import os
from dataclasses import dataclass, field

from intarsia.serving.types.errors import InputError


@dataclass(frozen=True)
class LoRARequest:
    """Names the LoRA adapter to generate with. The engine must have been started with `enable_lora`.

    Equal requests always mean the same weights. After changing an adapter's files, give another `lora_name` or
    `lora_int_id`, or set `load_inplace`.

    Attributes:
        lora_name: Any name for the adapter. Without `lora_path`, it must be one of the engine's `lora_modules`,
            or have been given to `load_lora_adapter`.
        lora_int_id: Tells apart versions of an adapter that have the same name and path.
        lora_path: A PEFT folder, or its name on the hub.
        load_inplace: If True, the files are read again, and from then on stand for this adapter.

    Raises:
        InputError: If a path stands where the id belongs.
    """

    lora_name: str
    lora_int_id: int = 1
    lora_path: str = ""
    load_inplace: bool = field(default=False, kw_only=True, compare=False)

    def __post_init__(self) -> None:
        if isinstance(self.lora_int_id, str | os.PathLike) and not self.lora_path:
            raise InputError(
                "The second argument of LoRARequest is lora_int_id, an integer. Give a path as lora_path.",
                "lora_int_id",
            )
