"""POST /tokenize, /detokenize and /v1/embed_tokens."""

from typing import Any

from intarsia.server.chat_request import ChatFields
from intarsia.server.errors import ApiError
from intarsia.server.protocol import Ids, RequestBody
from intarsia.server.settings import Settings
from intarsia.serving.engine.constraints import check_ids
from intarsia.serving.errors import InputError
from intarsia.serving.intake.tensors import to_npy_text
from intarsia.serving.service import Service
from intarsia.serving.tokenizer import Tokenizer


class TokenizeRequest(ChatFields):
    """Has `prompt` or `messages`. Rows and images count as they would in a completion."""

    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    def answer(self, service: Service, settings: Settings) -> dict[str, Any]:
        tokenizer = _tokenizer(service)
        if (self.prompt is None) == (not self.messages):
            raise InputError("Exactly one of prompt and messages must be given.", "prompt")
        if not self.messages:
            self.refuse_chat_fields()
        prompt = self.take_conversation(settings) if self.prompt is None else self.prompt
        ids = service.tokenize(prompt, self.add_special_tokens)
        names = [tokenizer.backend.id_to_token(token) or "" for token in ids] if self.return_token_strs else None
        return {
            "count": len(ids),
            "max_model_len": service.model_config.max_model_len,
            "tokens": ids,
            "token_strs": names,
        }


class DetokenizeRequest(RequestBody):
    tokens: Ids

    def answer(self, service: Service, settings: Settings) -> dict[str, Any]:
        check_ids(self.tokens, "tokens", service.model_config.get_vocab_size())
        return {"prompt": _tokenizer(service).backend.decode(self.tokens, skip_special_tokens=False)}


class EmbedTokensRequest(RequestBody):
    input: str | Ids
    add_special_tokens: bool = True

    def answer(self, service: Service, settings: Settings) -> dict[str, Any]:
        if not settings.enable_embed_tokens:
            raise ApiError(404, "This route needs --enable-embed-tokens.")
        rows = service.embed_tokens(self.input, self.add_special_tokens, service.model_config.max_model_len)
        return {"embeds": to_npy_text(rows)}


def _tokenizer(service: Service) -> Tokenizer:
    if service.tokenizer is None:
        raise InputError("No tokenizer is loaded.")
    return service.tokenizer
