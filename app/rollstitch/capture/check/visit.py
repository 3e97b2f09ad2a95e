"""Reaches an engine, learns which it is and what it serves, and has it examined."""

import asyncio
from typing import Any, get_args

from pydantic import Field, SecretStr

from rollstitch.capture.asking import Asker, Unanswered
from rollstitch.capture.check.findings import Examination, Finding, Served, Topic
from rollstitch.capture.engines.errors import MISSHAPEN
from rollstitch.capture.engines.served import ENGINES
from rollstitch.capture.proxy.fleet import Fleet, fault_of
from rollstitch.capture.proxy.forwarder import Forwarder
from rollstitch.capture.settings import EngineUrl
from rollstitch.environment import EnvironmentSettings
from rollstitch.errors import Invalid, Unavailable, shown

_LARGEST_PROBE = 2**20
_HEALTH_SECONDS = 30  # SGLang generates a token for it, and gives that 20


class CheckSettings(EnvironmentSettings):
    upstream: list[EngineUrl] = Field(min_length=1, description="An engine's URL.")
    model: str | None = Field(None, description="The model to check, if the engine serves several.")
    api_key: SecretStr | None = Field(None, description="The engine's key, if it wants one.")
    engine: Served | None = Field(None, description="vllm or sglang, if its list of models does not say.")
    allow: list[Topic] = Field([], description=f"A gap that leaves the exit status 0: {', '.join(get_args(Topic))}.")
    timeout_seconds: float = Field(120, gt=0, allow_inf_nan=False, description="For all of one engine's answers.")


async def check_engine(upstream: str, settings: CheckSettings) -> list[Finding]:
    """Raises `RollstitchError` if the engine cannot be checked."""
    forwarder = Forwarder(Fleet([upstream]), (), _LARGEST_PROBE)
    key = [(b"authorization", f"Bearer {settings.api_key.get_secret_value()}".encode())] if settings.api_key else []
    asker = Asker(forwarder, {"type": "http", "headers": key})
    try:
        async with asyncio.timeout(settings.timeout_seconds), forwarder.connected() as session:
            if fault := await fault_of(session, f"{upstream}/health", _HEALTH_SECONDS):
                raise Unavailable(
                    "engine_down", f"{fault}; start the engine, wait until it has loaded, or check --upstream"
                )
            cards = await _model_cards(asker, upstream)
            card = _chosen(cards, settings.model, upstream)
            return await Examination(asker, settings.engine or _maker(card, upstream), card["id"]).findings()
    except TimeoutError:
        detail = f"{upstream} did not answer within {settings.timeout_seconds:g} seconds, so it is frozen or very busy"
        raise Unavailable("engine_down", f"{detail}; try again, or raise --timeout-seconds") from None
    except Unanswered as error:
        if error.status in (401, 403):
            cure = "refuses the key; check" if key else "wants a key; give it as ROLLSTITCH_API_KEY or"
            raise Invalid("wrong_key", f"{upstream} {cure} --api-key") from None
        raise Unavailable("probe_failed", f"{upstream}{error}; mend that, and try again") from None


async def _model_cards(asker: Asker, upstream: str) -> dict[str, Any]:
    try:
        if cards := {card["id"]: card for card in (await asker.ask("/v1/models"))["data"]}:
            return cards
    except Unanswered as error:
        if error.status not in (404, 405, 500):  # the last is also what is not JSON
            raise
    except MISSHAPEN:
        pass
    raise Invalid("no_engine", f"{upstream}/v1/models lists no model; give the URL of vLLM or SGLang as --upstream")


def _chosen(cards: dict[str, Any], model: str | None, upstream: str) -> Any:
    if model in cards or (model is None and len(cards) == 1):
        return cards[model or next(iter(cards))]
    fault = "serves several models" if model is None else f"does not serve {shown(model)}"
    raise Invalid("unknown_model", f"{upstream} {fault}; give --model one of {', '.join(map(str, cards))}")


def _maker(card: Any, upstream: str) -> Served:
    owner = card.get("owned_by")
    for name in get_args(Served):
        if owner == name:
            return name  # type: ignore[no-any-return]
    detail = f"{upstream} calls itself {shown(owner)}, and the proxy serves only {' and '.join(ENGINES)}"
    raise Invalid("unknown_engine", f"{detail}; if it is one of them behind a gateway, say which with --engine")
