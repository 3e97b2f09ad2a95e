"""Errors as Anthropic words them."""

from rollstitch.capture.apis.translation.failure import Failure
from rollstitch.capture.fields import Json

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def worded(failure: Failure) -> tuple[int, Json]:
    status, message = failure.status, failure.message
    if failure.is_overflow:  # Claude Code compacts at these words, and reads from the numbers how much must go
        sizes = failure.overflow_sizes()
        status, message = 400, "prompt is too long: " + ("{} tokens > {} maximum".format(*sizes) if sizes else message)
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    details: Json = {"details": {"error_code": failure.code}} if failure.code else {}
    return status, {"type": "error", "error": {"type": kind, "message": message} | details}
