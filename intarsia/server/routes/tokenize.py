"""Answers POST /tokenize, /detokenize and /v1/embed_tokens."""

from abc import abstractmethod
from typing import Any

from intarsia.server.http.errors import ApiError
from intarsia.server.protocol.base import Ids, RequestBody
from intarsia.server.protocol.chat_request import ChatFields
from intarsia.server.settings import Settings
from intarsia.serving.engine.request.constraints import check_ids
from intarsia.serving.inputs.caller import Caller
from intarsia.serving.service import Service
from intarsia.serving.tokenizer.tokenizer import Tokenizer
from intarsia.serving.types.errors import InputError


class TokenRequest(RequestBody):
    """A request that is answered without running the model."""

    @abstractmethod
    def respond(self, service: Service, settings: Settings, caller: Caller) -> dict[str, Any]: ...


class TokenizeRequest(ChatFields, TokenRequest):
    """A request to tokenize has `prompt` or `messages`. Rows and images count as they would in a completion."""

    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    def respond(self, service: Service, settings: Settings, caller: Caller) -> dict[str, Any]:
        tokenizer = _require_tokenizer(service)
        has_prompt = self.prompt is not None
        has_messages = bool(self.messages)
        if has_prompt == has_messages:
            raise InputError("Exactly one of prompt and messages must be given.", "prompt")
        if not has_messages:
            self.refuse_chat_fields()
        prompt = self.take_conversation(settings) if has_messages else self.prompt
        ids = service.tokenize(prompt, self.add_special_tokens, caller)
        token_strs = None
        if self.return_token_strs:
            token_strs = [tokenizer.backend.id_to_token(token) or "" for token in ids]
        return {
            "count": len(ids),
            "max_model_len": service.limits.max_model_len,
            "tokens": ids,
            "token_strs": token_strs,
        }


class DetokenizeRequest(TokenRequest):
    tokens: Ids

    def respond(self, service: Service, settings: Settings, caller: Caller) -> dict[str, Any]:
        check_ids(self.tokens, "tokens", service.limits.vocab_size)
        tokenizer = _require_tokenizer(service)
        return {"prompt": tokenizer.backend.decode(self.tokens, skip_special_tokens=False)}


class EmbedTokensRequest(TokenRequest):
    input: str | Ids
    add_special_tokens: bool = True

    def respond(self, service: Service, settings: Settings, caller: Caller) -> dict[str, Any]:
        if not settings.enable_embed_tokens:
            raise ApiError(404, "This route needs --enable-embed-tokens.")
        lora = self.lora_request(settings)
        rows = service.embed_tokens(self.input, self.add_special_tokens, lora, service.limits.max_model_len, caller)
        return {"embeds": rows}


def _require_tokenizer(service: Service) -> Tokenizer:
    if service.tokenizer is None:
        raise InputError("No tokenizer is loaded.")
    return service.tokenizer
