from dataclasses import dataclass, field


@dataclass(frozen=True)
class Settings:
    model_names: list[str]
    api_keys: list[str] = field(default_factory=list, repr=False)
    enable_prompt_tokens_details: bool = False
    chat_template_content_format: str = "auto"
    # A template is a program, and processor options can ask for any amount of work.
    trust_request_chat_template: bool = False
    trust_request_mm_kwargs: bool = False
