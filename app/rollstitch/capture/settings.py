"""Every setting of the middleware and the proxy. Each is also a ``ROLLSTITCH_*`` variable."""

import json
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, HttpUrl, model_validator
from pydantic_settings import NoDecode

from rollstitch.client.connection import DEFAULT_URL
from rollstitch.environment import EnvironmentSettings
from rollstitch.records.fields import DEFAULT_RUN, Id, Label


def _plain_url(text: str) -> str:
    url = HttpUrl(text)
    if url.username or url.password or url.query or url.fragment:
        raise ValueError("the URL has credentials, a query or a fragment; write it like http://HOST:PORT")
    return str(url).rstrip("/")


def _engine_root(url: str) -> str:
    return url.removesuffix("/v1")


def _listed(urls: object) -> object:
    """A variable holds one URL, or a JSON list."""
    if isinstance(urls, str):
        return json.loads(urls) if urls.lstrip().startswith("[") else [urls]
    return urls


Url = Annotated[str, AfterValidator(_plain_url)]
EngineUrl = Annotated[Url, AfterValidator(_engine_root)]


class _Capturing(EnvironmentSettings):
    run: Id = Field(DEFAULT_RUN, description="The run of a call whose URL names none.")
    engine: Literal["vllm", "sglang"] = Field("vllm", description="vllm or sglang.")
    heads: int = Field(0, ge=0, description="How many top logprobs to capture for each token.")
    routes: bool = Field(False, description="Capture routed experts. Chat replies then arrive all at once.")
    route_shape: Annotated[str, Field(pattern=r"^[1-9][0-9]*x[1-9][0-9]*$")] | None = Field(
        None, description="SGLang's layers and experts a token, such as 48x8, which it does not send."
    )
    live_streams: bool | None = Field(
        None, description="Off: ask for chat replies unstreamed, and stream the result. By default, on for vLLM only."
    )
    continuation: Literal["off", "exact"] = Field(
        "off", description="exact: a chat that continues an earlier call gets that call's exact tokens."
    )
    source: Label | None = Field(None, description="Names the engine on each capture; by default, its address.")
    logprobs_mode: Literal["raw", "processed"] | None = Field(
        None, description="What the engine's logprobs must be. They are probed, and a mismatch refuses calls."
    )
    retry_seconds: float = Field(30, ge=0, description="How long to retry an unreachable service.")
    max_request_mb: int = Field(64, ge=1, description="The largest request, after inflating, in MiB.")
    max_runs: int = Field(16, ge=1, description="How many runs keep a connection to the service.")
    memory_mb: int = Field(256, ge=1, description="Memory for each run's sent prompts, in MiB.")

    @model_validator(mode="after")
    def _routes_can_be_read(self) -> Self:
        if self.routes and self.engine == "sglang" and self.route_shape is None:
            raise ValueError("SGLang does not send the shape of its routes; set --route-shape, such as 48x8")
        return self

    @property
    def layers_and_experts(self) -> tuple[int, int] | None:
        if self.route_shape is None:
            return None
        layers, _, experts = self.route_shape.partition("x")
        return int(layers), int(experts)


class CaptureSettings(_Capturing):
    url: Url = Field(DEFAULT_URL, description="The rollstitch service.")


class Forwarding(_Capturing):
    """What a proxy needs, beside its own address and the service's."""

    upstream: Annotated[list[EngineUrl], NoDecode, BeforeValidator(_listed)] = Field(
        min_length=1, description="An engine's URL, for the proxy to forward to."
    )
    proxy_workers: int = Field(1, ge=1, description="The proxy's processes. They share its port.")
    health_seconds: float = Field(
        5, gt=0, allow_inf_nan=False, description="Between checks of an upstream. It has twice as long to answer."
    )
    drain_seconds: int = Field(25, ge=0, description="How long calls in flight get once the proxy is told to stop.")


class ProxySettings(Forwarding, CaptureSettings):
    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8471, ge=0, le=65535, description="The port to listen on; 0 picks a free one.")
