"""Defines the errors that a request can meet."""

from typing import Any

from intarsia.serving.types.display import Outputs


class InputError(ValueError):
    """A request cannot be served as it stands. Over HTTP it is a 400.

    Args:
        message: What is wrong. It gives shapes, types and limits, never the content of a prompt.
        param: The name of the field at fault.

    Attributes:
        param: The name of the field at fault, or None if no single field is.
        outputs: The outputs that had finished when a call of `LLM` raised it, as in `LLM.partial_outputs`.
    """

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.outputs: list[Any] = Outputs()


class NotLoadedError(InputError):
    """What was to be unloaded is not there. Over HTTP it is a 404."""


class EngineStoppedError(RuntimeError):
    """The engine has failed or has been closed. It never runs again, so start a new one."""


class AsleepError(RuntimeError):
    """The engine has been put to sleep, and runs nothing until `wake_up`. Over HTTP it is a 503.

    Args:
        message: What is asleep, and how to wake it.
    """

    def __init__(self, message: str = "The engine is asleep. Call wake_up first.") -> None:
        super().__init__(message)


class BusyError(RuntimeError):
    """The request was refused for lack of capacity. The same request may succeed later."""


class TooManyWaitingError(BusyError):
    """Too many requests wait for one slow thing, such as an encoder. Their caller may queue them itself."""


def context_length_is(max_model_len: int) -> str:
    """Returns OpenAI's exact sentence, by which gateways such as LiteLLM recognise a prompt that is too long."""
    return f"This model's maximum context length is {max_model_len} tokens."
