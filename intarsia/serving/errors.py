from typing import Any


class InputError(ValueError):
    """A request that cannot be served as it stands. `param` names the field at fault.

    Messages give shapes, types and limits, never the content of a prompt.
    """

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        # From `LLM.generate` on a long iterable: those of the prompts before the bad one.
        self.outputs: list[Any] = []


class EngineStoppedError(RuntimeError):
    """The engine has failed or has been closed."""


class BusyError(RuntimeError):
    """The same request may succeed later."""


def context_length_is(max_model_len: int) -> str:
    """In OpenAI's words, by which gateways such as LiteLLM know a prompt that is too long."""
    return f"This model's maximum context length is {max_model_len} tokens."
