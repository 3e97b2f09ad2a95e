"""What shaped the distribution that a call's tokens were drawn from, beside its temperature."""

from typing import Annotated

from pydantic import Field, with_config
from typing_extensions import TypedDict

from rollstitch.records.fields import STRICT, Label, Listed, Natural


@with_config(STRICT)
class Sampling(TypedDict, total=False):
    """The settings as the engine applied them, its defaults included."""

    top_p: Annotated[float, Field(ge=0, le=1)]
    top_k: Natural  # 0 is off
    min_p: Annotated[float, Field(ge=0, le=1)]
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    max_tokens: Natural
    shaped_by: Listed[Label]  # whatever else changed the distribution, such as "grammar" or "min_tokens"
    forced_by: Listed[Label]  # whatever may have chosen tokens for the model, such as "logit_bias"


# The value at which each setting leaves the distribution alone.
NO_TRUNCATION = {"top_p": 1.0, "top_k": 0, "min_p": 0.0}
NO_PENALTY = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
LEAST_TEMPERATURE = 0.01  # vLLM raises a lower one to it, unless it is 0
