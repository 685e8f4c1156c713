"""The body of POST /v1/completions."""

from typing import Annotated, Any

from pydantic import (
    Field,
    field_validator,
)

from intarsia.server.protocol import (
    MAX_CHOICES,
    MAX_PARTS,
    MAX_PROMPTS,
    GenerationRequest,
    Ids,
    Part,
    RequestBody,
    Tensor,
    Texts,
)
from intarsia.server.settings import Settings
from intarsia.serving.errors import InputError
from intarsia.serving.intake.tensors import Base64
from intarsia.serving.service import Service

Prompts = str | Ids | Texts | Annotated[list[Ids], Field(fail_fast=True)]


class PromptFields(RequestBody):
    prompt: Prompts | None = None
    prompt_embeds: Tensor | Annotated[list[Tensor], Field(fail_fast=True)] | None = Field(
        None,
        description="A prompt of (T, hidden) rows, or several: the base64 of a torch.save, .npy or safetensors file.",
    )
    prompt_token_ids: Ids | None = None
    prompt_is_token_ids: Annotated[list[bool], Field(fail_fast=True)] | None = None
    prompt_parts: Annotated[list[Part], Field(fail_fast=True, max_length=MAX_PARTS)] | None = Field(
        None, description="One prompt, of parts that are joined with nothing between."
    )

    def take_plain_prompts(self, settings: Settings, name: str) -> list[Any]:
        """Rows come first, as in vLLM."""
        embeds = (
            [self.prompt_embeds] if isinstance(self.prompt_embeds, str | Base64 | bytes) else self.prompt_embeds or []
        )
        if self.prompt in ("", [""]) and (embeds or self.prompt_parts is not None):
            self.prompt = None
        is_single = isinstance(self.prompt, str) or (self.prompt and isinstance(self.prompt[0], int))
        others: Any = [self.prompt] if is_single else self.prompt or []
        if (count := len(embeds) + len(others)) > MAX_PROMPTS:
            field = "prompt_embeds" if embeds else name
            raise InputError(f"{field} holds {count} prompts; expected at most {MAX_PROMPTS}.", field)

        prompts: list[dict[str, Any]] = [{"prompt_embeds": payload} for payload in embeds]
        if self.prompt_token_ids is not None or self.prompt_is_token_ids is not None:
            if len(prompts) != 1:
                raise InputError(
                    "prompt_token_ids and prompt_is_token_ids go with one prompt_embeds; ids alone go in prompt.",
                    "prompt_token_ids",
                )
            prompts[0] |= {
                "prompt_token_ids": self.prompt_token_ids,
                "prompt_is_token_ids": self.prompt_is_token_ids,
            }
        if self.prompt_parts is not None:
            if prompts or self.prompt:
                raise InputError("prompt_parts cannot be sent with prompt or prompt_embeds.", "prompt_parts")
            prompts = [{"prompt_parts": self.prompt_parts}]
        prompts += [{"prompt" if isinstance(one, str) else "prompt_token_ids": one} for one in others]
        self.prompt_embeds = self.prompt_parts = None

        if not prompts:
            raise InputError(f"One of {name}, prompt_embeds and prompt_parts must be given.", name)
        return [prompt | self.extras(settings) for prompt in prompts]


class CompletionRequest(PromptFields, GenerationRequest):
    max_tokens: int = 16
    logprobs: int | None = None

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_off(cls, value: Any) -> Any:
        return None if value is False else value

    @property
    def echoes_only(self) -> bool:
        return self.echo and self.most_tokens == 0

    def take_prompts(self, settings: Settings) -> list[Any]:
        prompts = self.take_plain_prompts(settings, "prompt")
        if len(prompts) * self.n > MAX_CHOICES:
            raise InputError(f"n asks for {len(prompts) * self.n} choices; expected at most {MAX_CHOICES}.", "n")
        return prompts

    def own_sampling(self, service: Service, settings: Settings) -> dict[str, Any]:
        scores_prompt = self.echo and self.prompt_logprobs is None
        return {
            "prompt_logprobs": self.logprobs if scores_prompt else self.prompt_logprobs,
            "max_tokens": 1 if self.echoes_only else self.most_tokens,  # that one is left out of the response
        }
