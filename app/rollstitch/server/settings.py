"""Every setting of the server. Each is a flag of ``rollstitch serve`` and a ``ROLLSTITCH_*`` variable."""

import os
from typing import Literal, Self

from pydantic import Field, SecretStr, model_validator

from rollstitch.environment import EnvironmentSettings

MIB = 2**20


class Settings(EnvironmentSettings):
    host: str = Field(
        "127.0.0.1", description="The address to listen on. Beyond loopback it needs tokens or --no-auth."
    )
    port: int = Field(8470, ge=0, le=65535, description="The port to listen on; 0 picks a free one.")
    store: str = Field("rollstitch-store", description="A folder, `redis://...` or `redis+cluster://...`.")
    waive_durability: bool = Field(False, description="Use a Redis that could lose acknowledged records.")
    retention_hours: float | None = Field(
        None, gt=0, allow_inf_nan=False, description="Delete every rollout that has been idle this long."
    )
    tokenizer: str | None = Field(None, description="A tokenizer.json, its folder or a Hub model: turns ids into text.")
    exclude: str | None = Field(None, description='A side-call filter for every seal, as JSON: {"models": ["titler"]}.')
    log_level: Literal["info", "warning", "error"] = Field("info", description="info, warning or error.")

    push_token: SecretStr | None = Field(None, description="Bearer tokens, by commas, that may push and read captures.")
    train_token: SecretStr | None = Field(None, description="Those that may open, seal, retire, delete and read.")
    read_token: SecretStr | None = Field(None, description="Those that may only read.")
    no_auth: bool = Field(False, description="Serve other machines without tokens.")
    allowed_host: list[str] = Field([], description="Without tokens: a DNS name by which callers reach this server.")

    workers: int = Field(4, ge=1, description="Threads that decode, assemble and encode.")
    cache_mb: int = Field(192, ge=1, description="Memory for recent rollouts, in MiB.")
    max_queue: int = Field(1024, ge=1, description="Queued jobs past which requests get 429.")
    max_buffer_mb: int = Field(1024, ge=1, description="Memory for requests and replies in flight, in MiB.")
    stuck_seconds: float = Field(60, gt=0, description="/healthz fails once a commit has taken this long.")
    max_record_mb: int = Field(480, ge=1, le=480, description="The largest record or other single document, in MiB.")
    max_body_mb: int = Field(4096, ge=1, description="The largest stream of records, after inflating, in MiB.")
    max_context_tokens: int = Field(2**22, ge=1, description="The longest prompt and generation of one call.")
    max_calls: int = Field(50_000, ge=1, description="The most calls in one rollout.")
    max_head_size: int = Field(1024, ge=1, description="The most top logprobs for one token.")
    max_route_bytes: int = Field(4096, ge=1, description="The most bytes of routed experts for one token.")
    max_output_tokens: int = Field(
        2**30, ge=1, description="The most tokens that one rollout may expand to in a reply."
    )

    @property
    def has_tokens(self) -> bool:
        return any(token is not None for token in (self.push_token, self.train_token, self.read_token))

    @model_validator(mode="after")
    def _a_missing_secret_opens_nothing(self) -> Self:
        if self.no_auth or self.has_tokens:
            return self
        for name in ("ROLLSTITCH_PUSH_TOKEN", "ROLLSTITCH_TRAIN_TOKEN", "ROLLSTITCH_READ_TOKEN"):
            if os.environ.get(name) == "":
                raise ValueError(f"{name} is empty, and no other token is set; give it one, or pass --no-auth")
        return self
