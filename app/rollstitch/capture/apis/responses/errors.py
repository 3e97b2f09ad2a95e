"""Errors as OpenAI words them."""

from rollstitch.capture.apis.translation.failure import Failure
from rollstitch.capture.fields import Json


def worded(failure: Failure) -> tuple[int, Json]:
    status, code, field = failure.status, failure.code, None
    if failure.is_overflow:
        status, code, field = 400, "context_length_exceeded", "input"
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": failure.message, "type": kind, "param": field, "code": code}}


def response_error(failure: Failure) -> Json:
    """Of a failed response. By its code Codex knows an overflow, and whether to try again."""
    if failure.is_overflow:
        code = "context_length_exceeded"
    elif failure.status == 429:
        code = "rate_limit_exceeded"
    else:
        code = "invalid_prompt" if failure.status < 500 else "server_error"
    return {"code": code, "message": failure.message}
