from dataclasses import dataclass, field


@dataclass(frozen=True)
class Settings:
    model_names: list[str]
    api_keys: list[str] = field(default_factory=list, repr=False)
    enable_prompt_tokens_details: bool = False
