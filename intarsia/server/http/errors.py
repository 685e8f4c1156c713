"""Turns exceptions into error responses, in vLLM's format or in Anthropic's."""

import json
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from intarsia.serving.types.errors import AsleepError, BusyError, EngineStoppedError, InputError, NotLoadedError

_ERROR_TYPES = {
    400: "BadRequestError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    408: "RequestTimeoutError",
    429: "RateLimitError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}
_ANTHROPIC_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def speaks_anthropic(path: str) -> bool:
    """Says whether a path, which may begin with the server's root path, belongs to the Messages API."""
    return "/v1/messages/" in f"{path}/"


class ApiError(Exception):
    """An error that the client is told about, with its HTTP status and the field that is at fault."""

    def __init__(self, status: int, message: str, param: str | None = None, error_type: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.error_type = error_type or _ERROR_TYPES.get(status, "BadRequestError")

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """Returns what the client is told about an exception. An unexpected one is a 500 that reveals nothing."""
        match error:
            case ApiError():
                return error
            case NotLoadedError():
                return cls(404, str(error), error.param)
            case InputError():
                return cls(400, str(error), error.param)
            case BusyError():
                return cls(429, str(error))
            case EngineStoppedError() | AsleepError():
                return cls(503, str(error))
            case RequestValidationError():  # FastAPI raises this for a query's parameter.
                problem = error.errors()[0]
                return cls(400, f"{problem['loc'][-1]}: {problem['msg']}.", str(problem["loc"][-1]))
            case HTTPException():
                return cls(error.status_code, error.detail)
        return cls(500, "The server failed on this request; its log has the details.")

    def body(self) -> dict[str, Any]:
        return {"error": {"message": str(self), "type": self.error_type, "param": self.param, "code": self.status}}

    def anthropic_body(self) -> dict[str, Any]:
        other_type = "api_error" if self.status >= 500 else "invalid_request_error"
        error_type = _ANTHROPIC_ERROR_TYPES.get(self.status, other_type)
        return {"type": "error", "error": {"type": error_type, "message": str(self)}}

    def response(self, path: str) -> Response:
        """Returns the response in the format that the clients of the request's path read."""
        body = self.anthropic_body() if speaks_anthropic(path) else self.body()
        headers = {408: {"Connection": "close"}, 429: {"Retry-After": "1"}}.get(self.status)
        return Response(json.dumps(body), self.status, headers, media_type="application/json")


class ThreadNotFoundError(ApiError):
    """A message goes on from a thread, and none is kept. By its code, Anthropic's clients know to send all again."""

    def __init__(self) -> None:
        super().__init__(404, "This server keeps no threads; send the whole conversation.", "thread")

    def anthropic_body(self) -> dict[str, Any]:
        body = super().anthropic_body()
        body["error"]["details"] = {"error_code": "thread_not_found"}
        return body


def malformed_body(message: str, param: str | None = None) -> ApiError:
    """Returns the 400 for a body that cannot be parsed or validated. As in vLLM, it has an error type of its own."""
    return ApiError(400, message, param, error_type="Bad Request")


def compressed_body(encoding: str) -> ApiError:
    return malformed_body(f"The body is compressed ({encoding}), which is not supported; send it plain.")
