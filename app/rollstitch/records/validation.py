"""Validates a value against a model, and words each fault so that it names the place and the cure."""

from difflib import get_close_matches
from typing import TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from rollstitch.errors import Invalid, shown

Model = TypeVar("Model", bound=BaseModel)
ID_CURE = "use 1 to 200 characters of A-Za-z0-9._:- that start with a letter or digit"
_MOST_FAULTS_SHOWN = 3
_MOST_FAULTS_READ = 2**17  # each costs a kilobyte to read, and one byte of input can be one


def validated(model: type[Model], value: object, code: str = "invalid_request", from_text: bool = False) -> Model:
    """``from_text`` is for query strings, where numbers and booleans come spelled out."""
    try:
        result: Model = model.__pydantic_validator__.validate_python(value, strict=False if from_text else None)
    except ValidationError as error:
        if (count := error.error_count()) > _MOST_FAULTS_READ:
            raise Invalid(code, f"it has {count} faults, too many to read; send a part of it to see them") from None
        faults = error.errors(include_url=False)
        # A misspelt field also shows up as a missing one; the misspelling is the cause.
        faults.sort(key=lambda fault: fault["type"] != "extra_forbidden")
        raise Invalid(code, "; ".join(_describe(model, fault) for fault in faults[:_MOST_FAULTS_SHOWN])) from None
    return result


def _describe(model: type[BaseModel], fault: ErrorDetails) -> str:
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:80]}" for part in fault["loc"]).lstrip(".")
    match fault["type"]:
        case "missing":
            return f"{place} is missing; add it"
        case "extra_forbidden":
            alike = get_close_matches(str(fault["loc"][-1])[:80], model.model_fields, n=1)
            return f"{place} is not a known field; " + (f"did you mean {alike[0]}?" if alike else "remove it")
        case "value_error":
            message = str(fault["ctx"]["error"])
            is_about_it = message.startswith("has ")
            return (
                place + message
                if message.startswith(".") or not (place or is_about_it)
                else f"{place or 'it'} {message}"
            )
        case "model_type" | "dict_type":
            return f"{place or 'it'} is {shown(fault['input'])}; send an object"
        case "string_pattern_mismatch":
            return f"{place} is {shown(fault['input'])}; {ID_CURE}"
    expectation = fault["msg"].replace("Input", "it", 1)
    return f"{place or 'it'} is {shown(fault['input'])}; {expectation[:1].lower()}{expectation[1:]}"
