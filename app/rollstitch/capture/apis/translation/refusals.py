"""A request is read as plain JSON, for speed. What does not fit is refused with its place."""

from collections.abc import Callable
from typing import Any

from rollstitch.capture.engines.errors import MISSHAPEN
from rollstitch.errors import Invalid, shown


def untranslatable(what: str, cure: str = "leave it out") -> Invalid:
    return Invalid("untranslatable_request", f"{what} has no form in an engine's chat; {cure}")


def read_field(name: str, value: Any, read: Callable[[Any], object]) -> None:
    """Unless the field is absent."""
    try:
        if value is not None:
            read(value)
    except (Invalid, *MISSHAPEN) as error:
        raise _placed(name, error) from None


def read_each(name: str, values: Any, read: Callable[[Any], object]) -> None:
    if not isinstance(values, list):
        raise Invalid("invalid_request", f"{name} is {shown(values)}; send a list")
    for at, value in enumerate(values):
        try:
            read(value)
        except (Invalid, *MISSHAPEN) as error:
            raise _placed(f"{name}[{at}]", error) from None


def string(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{shown(value)} is no string")
    return value


def _placed(place: str, error: BaseException) -> Invalid:
    if isinstance(error, Invalid):
        return Invalid(error.code, f"{place}: {error.detail}")
    cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
    return Invalid("invalid_request", f"{place} is malformed ({cause[:200]}); send it as this API's SDK does")
